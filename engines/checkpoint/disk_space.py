"""Warns when the checkpoints that a run will keep do not fit on its disk."""

import logging
import math
import shutil
from typing import NamedTuple

from engines.checkpoint.state import BestModelRule, TrainState
from engines.settings import Settings
from engines.storage.run_folder import RunFolder

logger = logging.getLogger(__name__)


class CheckpointBytes(NamedTuple):
    weights: float
    with_optimizer: float


def saves_to_come(settings: Settings, state: TrainState, steps_per_epoch: int) -> int:
    """The number of regular checkpoints in the rest of a run. `settings` has its intervals in steps."""
    interval = steps_per_epoch if settings.save_strategy == "epoch" else settings.save_steps
    if state.is_done or settings.save_strategy == "no" or not interval:
        return 0
    return math.ceil(state.total_steps / interval) - int(state.step // interval)


def warn_if_too_small(run: RunFolder, settings: Settings, size: CheckpointBytes, saves: int) -> None:
    """`saves` regular checkpoints are still to come. Those that the run has already take their room now."""
    free, existing = shutil.disk_usage(run.path).free, len(run.checkpoint_steps())
    keeps_best = BestModelRule.of(settings) is not None

    def kept(limit: int | None) -> int:
        unlimited = existing + saves + keeps_best
        # The best checkpoint is kept beside the newest, whatever the limit.
        return unlimited if limit is None else min(unlimited, max(limit, 1 + keeps_best))

    def needed(limit: int | None, each: float) -> float:
        # A checkpoint is complete before the one that it replaces is removed, and a stop saves the optimizer's state.
        # The final model is smaller than that.
        return max(kept(limit) - existing, 0) * each + size.with_optimizer

    limit, each = settings.save_total_limit, size.weights if settings.save_only_model else size.with_optimizer
    if needed(limit, each) <= free:
        return
    # More than a few are rarely wanted.
    if lower := next((lower for lower in (3, 2, 1) if needed(lower, each) <= free), None):
        advice = f"Pass --save_total_limit {lower}"
    elif needed(1, size.weights) <= free:
        advice = "Pass --save_only_model --save_total_limit 1"
    else:
        advice = "Free some space"
    logger.warning(
        "%s has %s free, but the run will need %s: it keeps %s checkpoint(s) of %s, and needs room to write one more. "
        "%s, or choose an --output_dir on a larger disk.",
        *(run.path, _shown(free), _shown(needed(limit, each)), f"{kept(limit):,}", _shown(each), advice),
    )


def _shown(size: float) -> str:
    return f"{size / 1e9:,.1f} GB" if size >= 1e9 else f"{size / 1e6:.1f} MB"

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
    each = size.weights if settings.save_only_model else size.with_optimizer
    keeps_best = BestModelRule.of(settings) is not None

    def kept(limit: int | None) -> int:
        unlimited = existing + saves + keeps_best
        # The best checkpoint is kept beside the newest, whatever the limit.
        return unlimited if limit is None else min(unlimited, max(limit, 1 + keeps_best))

    def needed(limit: int | None) -> float:
        # A checkpoint is complete before the one that it replaces is removed, and a stop saves the optimizer's state.
        # The final model is smaller than that.
        return max(kept(limit) - existing, 0) * each + size.with_optimizer

    if needed(settings.save_total_limit) <= free:
        return
    # More than a few are rarely wanted.
    if limit := next((limit for limit in (3, 2, 1) if needed(limit) <= free), None):
        advice = f"Pass --save_total_limit {limit}"
    else:
        advice = "Free some space" if settings.save_only_model else "Pass --save_only_model --save_total_limit 1"
    logger.warning(
        "%s has %s free, but the run will need %s more: it keeps %s checkpoint(s) of %s, and writes one more before "
        "it removes any. %s, or choose an --output_dir on a larger disk.",
        *(run.path, _shown(free), _shown(needed(settings.save_total_limit))),
        *(f"{kept(settings.save_total_limit):,}", _shown(each), advice),
    )


def _shown(size: float) -> str:
    return f"{size / 1e9:,.1f} GB" if size >= 1e9 else f"{size / 1e6:.1f} MB"

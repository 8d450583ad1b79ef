"""How many checkpoints a run should keep, and the disk space that they take."""

from typing import NamedTuple

from engines.checkpoint.state import BestModelRule
from engines.config.run_config import RunConfig
from finetune.commands.plan.estimate import checkpoint_bytes
from finetune.commands.plan.methods import Method

# A second checkpoint is something to resume from if the newest one is damaged.
_LIMITS = (2, 1)


class DiskUse(NamedTuple):
    checkpoint: float
    save_total_limit: int
    total: float
    """The checkpoints that are kept, and the next one, which is complete before an old one is removed."""
    fits: bool


def disk_use(method: Method, run_config: RunConfig, free: int | None) -> DiskUse:
    """Keep as many checkpoints as the user asked for, or else two if they fit in `free` bytes, or else one."""
    settings = run_config.settings
    resumable = checkpoint_bytes(method, run_config, with_optimizer=True)
    checkpoint = checkpoint_bytes(method, run_config, with_optimizer=not settings.save_only_model)
    keeps_best = BestModelRule.of(settings) is not None
    if settings.save_strategy == "no" and not keeps_best:
        # Such a run saves a checkpoint only if it is stopped.
        return DiskUse(checkpoint, settings.save_total_limit or 1, resumable, fits=free is None or resumable <= free)
    beside_those_kept = checkpoint
    if settings.save_only_model and settings.save_minutes:
        # Timed checkpoints have the optimizer state in any case, and the newest is kept until the next is complete.
        beside_those_kept = 2 * resumable
    # The best checkpoint is kept beside the newest, whatever the limit.
    fewest = 2 if keeps_best else 1
    for limit in [settings.save_total_limit] if settings.save_total_limit else _LIMITS:
        total = max(limit, fewest) * checkpoint + beside_those_kept
        if free is None or total <= free:
            return DiskUse(checkpoint, limit, total, fits=True)
    return DiskUse(checkpoint, limit, total, fits=False)

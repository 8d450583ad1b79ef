"""How many data workers decode images for a GPU, where the user names no number."""

import logging
import math
import os
import shutil
import socket
from pathlib import Path

from engines.distributed.world import World
from engines.settings import DEFAULT_GLOBAL_BATCH_SIZE, Settings
from engines.trainer.task import EVAL_EXAMPLES_PER_RANK

logger = logging.getLogger(__name__)

_MAX_WORKERS = 8
_SHARED_MEMORY = Path("/dev/shm")
# A worker prefetches two steps, and other programs may need shared memory too.
_STEPS_PER_WORKER = 4


def default_workers(settings: Settings, world: World, image_bytes: int) -> int:
    """Collective. One for each spare core of this rank, as far as shared memory holds their batches.

    A worker that runs out of it is killed, and a container has only 64 MB unless it was given more.
    """
    host, cores = socket.gethostname(), os.sched_getaffinity(0)
    neighbours = [theirs for other, theirs in world.gather([host, sorted(cores)]) if other == host]
    ranks_on_cores = sum(not cores.isdisjoint(theirs) for theirs in neighbours)
    wanted = min(max(len(cores) // ranks_on_cores - 1, 0), _MAX_WORKERS)
    free_bytes = shutil.disk_usage(_SHARED_MEMORY).free if _SHARED_MEMORY.is_dir() else 0
    bytes_per_worker = _STEPS_PER_WORKER * _images_at_once(settings, world) * image_bytes
    workers = min(wanted, free_bytes // (bytes_per_worker * len(neighbours)))
    logger.info("Each rank decodes images with %d data workers (--dataloader_num_workers).", workers)
    if workers < wanted:
        logger.warning(
            "%s has only %.0f MB free, which is too little for %d data workers, so the GPU may wait for images. "
            "Give a container more with `docker run --shm-size`.",
            *(_SHARED_MEMORY, free_bytes / 1e6, wanted),
        )
    return workers


def _images_at_once(settings: Settings, world: World) -> int:
    """An upper bound on a rank's local batch in training plus that in evaluation, whose workers run side by side."""
    per_device = settings.per_device_train_batch_size or DEFAULT_GLOBAL_BATCH_SIZE
    training = per_device * (settings.gradient_accumulation_steps or 1)
    if settings.global_batch_size is not None:
        training = math.ceil(settings.global_batch_size / world.size)
    return training + max(EVAL_EXAMPLES_PER_RANK, settings.per_device_eval_batch_size or 0)

"""Logging: our messages from rank 0 only, and the libraries' messages only in verbose mode."""

import logging
import os
import sys
import warnings

from engines.distributed.launch import launched_rank
from engines.system.terminal import say

_QUIET_LIBRARIES = {
    "TRANSFORMERS_VERBOSITY": "error",
    "DATASETS_VERBOSITY": "error",
    "HF_HUB_VERBOSITY": "error",
    "TORCH_CPP_LOG_LEVEL": "ERROR",
}
_NOISY_LOGGERS = (
    "DeepSpeed",
    "bitsandbytes.backends.cpu.ops",
    "timm.scheduler.cosine_lr",
)


class _Handler(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        prefix = f"{record.levelname.lower()}: " if record.levelno >= logging.WARNING else ""
        say(prefix + self.format(record), sys.stderr)


def set_up(verbose: bool) -> None:
    """Call this before the libraries are imported: some read their verbosity only then."""
    for package in ("engines", "finetune"):
        logger = logging.getLogger(package)
        logger.handlers = [_Handler()]
        logger.propagate = False
        logger.setLevel(logging.INFO if launched_rank() == 0 else logging.ERROR)
    if verbose:
        return
    for name, value in _QUIET_LIBRARIES.items():
        os.environ.setdefault(name, value)
    if launched_rank() != 0 or not sys.stderr.isatty():
        os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")
    if not sys.warnoptions:
        warnings.simplefilter("ignore")
    # These libraries set their loggers' levels as they are imported, but leave filters alone.
    for name in _NOISY_LOGGERS:
        logging.getLogger(name).addFilter(lambda record: record.levelno >= logging.ERROR)

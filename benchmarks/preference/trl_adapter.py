"""The one private name of TRL that the benchmark uses."""

from contextlib import AbstractContextManager
from typing import Any
from unittest import mock


def scoring_only_answers() -> AbstractContextManager[Any]:
    """Has TRL's output layer skip prompts and padding, as it does on a GPU. On a CPU it computes all their logits.

    The kernels have their own copy of this name, so they still take their path for a CPU.
    """
    return mock.patch("trl.trainer.utils._use_triton", return_value=True)

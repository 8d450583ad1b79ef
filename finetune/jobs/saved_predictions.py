"""`--do_predict`: a file in the output folder with what the model predicts for the test set."""

import logging
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from engines.errors import UsageError
from engines.settings import Settings

logger = logging.getLogger(__name__)


def split_to_predict(values: Mapping[str, Any]) -> dict[str, Any]:
    """Return the default for --dataset_test_split. Hugging Face's scripts predict a dataset's `test` split."""
    has_test_split = values.get("do_predict") and values.get("dataset_name") and "test_file" not in values
    return {"dataset_test_split": "test"} if has_test_split else {}


def check_can_predict(do_predict: bool, test: Any, command: str = "predict") -> None:
    if do_predict and test is None:
        raise UsageError(
            f"--do_predict needs a test set. Pass --test_file; or for unlabelled data, `finetune {command}`."
        )


def save_predictions(
    path: Path, text: str | None, settings: Settings, *, beside: Mapping[str, str] | None = None
) -> None:
    """Collective. `text` is None if the run had finished before, and so did not evaluate again.

    `beside` has the names and texts of any files that go with it.
    """
    # These import torch, which `--help` should not wait for.
    from engines.distributed import world
    from engines.storage.run_folder import RunFolder
    from engines.system import atomic

    run = RunFolder(path.parent, world.launched(settings.ddp_timeout))
    with run.on_main(path.name):
        if run.world.is_main and text is not None:
            for name, content in {**(beside or {}), path.name: text}.items():
                atomic.write_bytes(path.with_name(name), content.encode())
    if text is not None or path.exists():
        logger.info("The predictions are in %s", path)
    else:
        logger.warning(
            "The run was evaluated before, so %s is not written. Evaluate its model with --do_train false.", path.name
        )

"""Every use of a private name of timm. tests/finetune/modeling/test_image_model.py fails if one changes."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from timm.models._hub import save_config_for_hf


def write_config(model: Any, folder: Path, entries: Mapping[str, Any], preprocessing: Mapping[str, Any]) -> None:
    """Write the config.json from which `timm.create_model("local-dir:...")` rebuilds `model`, with `entries` added."""
    save_config_for_hf(model, folder / "config.json", model_config=dict(entries), data_config=dict(preprocessing))

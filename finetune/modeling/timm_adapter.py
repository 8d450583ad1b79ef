"""Every use of a name that timm does not publish. tests/finetune/modeling/test_image_model.py fails if one changes."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from timm.models._hub import save_config_for_hf


def write_config(model: Any, folder: Path, entries: Mapping[str, Any], preprocessing: Mapping[str, Any]) -> None:
    """The config.json, with `entries` added, from which `timm.create_model("local-dir:...")` builds `model` again."""
    save_config_for_hf(model, folder / "config.json", model_config=dict(entries), data_config=dict(preprocessing))

"""Every use of a name that timm does not publish. tests/vision/test_model.py fails if one changes."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from timm.models._hub import save_config_for_hf


def write_config(model: Any, folder: Path, class_names: Sequence[str], preprocessing: Mapping[str, Any]) -> None:
    """The config.json from which `timm.create_model("local-dir:...")` builds `model` again."""
    labels = {"label_names": list(class_names)}
    save_config_for_hf(model, folder / "config.json", model_config=labels, data_config=dict(preprocessing))

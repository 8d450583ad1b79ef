"""Puts the base model's weights beside a classifier's adapter, so that transformers' `from_pretrained` loads it.

The class names need a config.json, and transformers expects a complete model in any folder that has one.
"""

import logging
import shutil
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError
from safetensors.torch import save_file

from engines.distributed.world import World
from engines.models import bottleneck
from engines.models.adapters.saved import is_plain_lora
from engines.models.dequantising import DequantisedFiles
from engines.models.formats import TransformersFormat
from engines.models.source import ModelHandle
from engines.models.weight_files import WeightFiles

logger = logging.getLogger(__name__)


def add_to(folder: Path, base: ModelHandle, config: Any) -> None:
    """Link to the base model's files, or write a copy if the vocabulary or the head has been resized."""
    base_format, files = base.format, base.weight_files()
    if files is None or not isinstance(base_format, TransformersFormat) or base_format.model.can_generate():
        return
    # transformers cannot load a model with a low-rank bottleneck at all.
    if bottleneck.Bottleneck.of(base_format.model.config):
        return
    if reason := _why_not_for_transformers(config, files):
        logger.warning(
            "%s, so the base model's weights are not put beside the adapter. Load it with peft's "
            "PeftModel.from_pretrained, or make a plain model of it with `finetune export --merge`.",
            reason,
        )
        return
    tensors = base_format.model.state_dict()
    try:
        if all(shape == tensors[name].shape for name, shape in base_format.stored_shapes(files).items()):
            _link(files, folder)
        else:
            _write(base, folder / "model.safetensors")
    except (OSError, SafetensorError) as error:
        # The adapter is saved, and the run must not fail because these are missing.
        logger.warning("The base model's weights could not be put beside the adapter, so load it with peft: %s", error)
        for path in list(folder.iterdir()):
            path.unlink()


def _why_not_for_transformers(config: Any, files: WeightFiles) -> str | None:
    """Return why `from_pretrained` must fail on the folder, where it would otherwise give wrong predictions."""
    if isinstance(files, DequantisedFiles):
        return "The base model's files are quantised, and the adapter's config.json is not for them"
    if not is_plain_lora(config):
        return "transformers may load this kind of adapter wrongly"
    if config.use_dora:
        return "transformers would load the adapter without DoRA's magnitude vectors"
    return None


def _link(files: WeightFiles, folder: Path) -> None:
    first = files.paths[0]
    entry = "model.safetensors" if first.suffix == ".safetensors" else "pytorch_model.bin"
    index = [] if first.name == entry else [first.with_name(f"{entry}.index.json")]
    for path in (*files.paths, *index):
        try:
            (folder / path.name).symlink_to(path.resolve())
        except OSError:
            # Some file systems, such as mounted buckets, have no links.
            shutil.copyfile(path, folder / path.name)


def _write(base: ModelHandle, path: Path) -> None:
    """Write the base model's weights. Most are memory-mapped from its files, and take no memory of their own."""
    wanted = set(base.names) - {name for name, stored_rows in base.new_parameters().items() if not stored_rows}
    tensors = {}
    for name, tensor in base.tensors(World(torch.device("cpu"))):
        tensors[name] = tensor
        # The tensors that the base model lacks would be initialised next, with a warning that is untrue here: the
        # adapter holds them.
        if wanted <= tensors.keys():
            break
    stored = base.format.to_stored(tensors)
    save_file({key: tensor.contiguous() for key, tensor in stored.items()}, path, metadata={"format": "pt"})

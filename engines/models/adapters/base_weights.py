"""The base model's weights beside a classifier's adapter, so that transformers' own `from_pretrained` loads the folder.

The classes' names need a config.json, and transformers looks for a whole model in any folder that has one.
"""

import logging
import shutil
from pathlib import Path

import torch
from safetensors import SafetensorError
from safetensors.torch import save_file

from engines.distributed.world import World
from engines.models import bottleneck
from engines.models.formats import TransformersFormat
from engines.models.source import ModelHandle
from engines.models.weight_files import WeightFiles

logger = logging.getLogger(__name__)


def add_to(folder: Path, base: ModelHandle) -> None:
    """As links to the base's files; or written out, where the vocabulary or the head has another size than there."""
    layout, files = base.format, base.weight_files()
    if files is None or not isinstance(layout, TransformersFormat) or layout.model.can_generate():
        return
    # transformers cannot load a model with a low-rank cut at all.
    if bottleneck.Bottleneck.of(layout.model.config):
        return
    tensors = layout.model.state_dict()
    try:
        if all(shape == tensors[name].shape for name, shape in layout.stored_shapes(files).items()):
            _link(files, folder)
        else:
            _write(base, folder / "model.safetensors")
    except (OSError, SafetensorError) as error:
        # The adapter is saved, and the run must not fail for want of these.
        logger.warning("The base model's weights could not be put beside the adapter, so load it with peft: %s", error)
        for path in list(folder.iterdir()):
            path.unlink()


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
    """Most of the tensors are mapped from the base's files, and take no memory of their own."""
    wanted = set(base.names) - {name for name, kept in base.new_parameters().items() if not kept}
    tensors = {}
    for name, tensor in base.tensors(World(torch.device("cpu"))):
        tensors[name] = tensor
        # What the base lacks would be drawn next, with a warning that is now untrue: the adapter holds it.
        if wanted <= tensors.keys():
            break
    stored = base.format.to_stored(tensors)
    save_file({key: tensor.contiguous() for key, tensor in stored.items()}, path, metadata={"format": "pt"})

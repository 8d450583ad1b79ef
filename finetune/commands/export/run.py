"""Writes the exported folder atomically, with at most one shard in memory."""

import logging
import shutil
from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path

import torch
from torch import Tensor

from engines.checkpoint.weights import write_in_turn
from engines.errors import UsageError
from engines.models import bottleneck, config_file, tokenizer_files
from engines.models.formats import FolderFormat
from engines.models.source import ModelSource
from engines.storage.manifest import is_unlisted
from engines.storage.run_folder import MODEL_FILES, PROCESSOR_FILES, TOKENIZER_FILES
from engines.system import atomic
from engines.system.nesting import load_json
from finetune.commands.export.card import model_card
from finetune.commands.export.flags import ExportJob
from finetune.commands.export.origin import Origin
from finetune.modeling.options import dtype_named

logger = logging.getLogger(__name__)

_CODE_FILES = ("configuration_*.py", "modeling_*.py", "tokenization_*.py")
_SHARD_BYTES = (100e6, 2000e6)
_SHARDS = 10


def export(job: ExportJob) -> None:
    target = Path(job.output_dir).resolve()
    if target.exists() and (not target.is_dir() or any(target.iterdir())):
        raise UsageError(f"--output_dir {job.output_dir} is in use. Name a new or empty folder.")
    origin = Origin.find(Path(job.model_name_or_path))
    is_gguf = job.format == "gguf"
    is_merged = (job.merge or is_gguf) and origin.adapter is not None
    if job.merge and not is_merged:
        logger.info("%s holds a full model, so there is nothing to merge.", origin.path)
    with _staging(target) as folder:
        if is_gguf:
            # The gguf package is an extra.
            from finetune.commands.export.gguf.run import write_gguf

            write_gguf(origin, folder, job, lambda merged: _write_safetensors(origin, merged, job, is_merged))
        else:
            _write_safetensors(origin, folder, job, is_merged)
        card = model_card(origin, job.hub.hub_model_id or target.name, is_merged=is_merged, is_gguf=is_gguf)
        (folder / "README.md").write_text(card, "utf-8")


def _write_safetensors(origin: Origin, folder: Path, job: ExportJob, is_merged: bool) -> None:
    write = _write_merged if is_merged else _write_converted
    write(origin, folder, dtype_named(job.dtype) if job.dtype else None, job)
    _respell(folder)


def _write_converted(origin: Origin, folder: Path, requested: torch.dtype | None, job: ExportJob) -> None:
    """The tensors keep their stored names, so no model is built and any library's model works."""
    config, files = origin.config, origin.weights
    if config.get("quantization_config"):
        raise UsageError(f"{origin.path} is stored quantised, and cannot be converted. Name the unquantised model.")
    # A full model's checkpoint holds fp32 master weights, whatever dtype the base model had.
    base_dtype = origin.record["base_model"].get("dtype") if origin.is_checkpoint and origin.adapter is None else None
    dtype = requested or (getattr(torch, base_dtype) if base_dtype else None)
    base_dtypes = origin.record["base_model"].get("tensor_dtypes") if base_dtype and not requested else None

    def converted(key: str) -> Tensor:
        tensor = files.read(key)
        if base_dtypes is not None and tensor.is_floating_point():
            return tensor.to(getattr(torch, base_dtypes.get(key, base_dtype)))
        is_statistic = tensor.ndim < 2 and not key.endswith((".weight", ".bias"))
        return tensor.to(dtype) if dtype and tensor.is_floating_point() and (requested or not is_statistic) else tensor

    _copy(origin.path, folder, [*MODEL_FILES, *TOKENIZER_FILES, *_CODE_FILES])
    is_transformers = "model_type" in config and origin.adapter is None
    if is_transformers and dtype:
        atomic.write_json(folder / "config.json", config_file.with_dtype(config, str(dtype).removeprefix("torch.")))
    keys = files.keys()
    size = sum(tensor.numel() * (dtype or tensor.dtype).itemsize for tensor in map(files.read, keys))
    groups = ({key: converted(key)} for key in keys)
    stem = bottleneck.stem_for(config, "model" if origin.adapter is None else "adapter_model")
    write_in_turn(folder, stem, _refusing_fp16_overflow(groups), _shard_bytes(job, size) if is_transformers else None)


def _write_merged(origin: Origin, folder: Path, requested: torch.dtype | None, job: ExportJob) -> None:
    # peft takes seconds to import, and only a merge needs it.
    from engines.models.adapters.merging import merged_format, merged_tensors

    adapted = origin.adapted(_base_source(origin, job))
    folder_format, dtype = merged_format(adapted), requested or adapted.dtype
    folder_format.write_files(folder, dtype)
    _copy(origin.path, folder, [*TOKENIZER_FILES, *PROCESSOR_FILES, *_CODE_FILES])
    if not origin.is_timm and not (folder / "tokenizer_config.json").exists():
        _write_tokenizer_of_base(origin, folder, job)
    size = sum(parameter.numel() for parameter in folder_format.model.parameters()) * dtype.itemsize
    groups = _as_stored(folder_format, merged_tensors(adapted, requested))
    shard_bytes = _shard_bytes(job, size) if folder_format.may_shard else None
    write_in_turn(folder, folder_format.stem, _refusing_fp16_overflow(groups), shard_bytes)


def _base_source(origin: Origin, job: ExportJob) -> ModelSource:
    if origin.is_timm:
        from finetune.modeling.image_model import ImageModel

        return ImageModel.named(str(origin.path), cache_dir=job.cache_dir)
    import transformers

    from finetune.modeling.loading import load_config
    from finetune.modeling.sources import pretrained

    options = job.model(origin.path)
    head = origin.head
    auto_class = getattr(transformers, f"AutoModelFor{head.class_suffix if head else 'CausalLM'}")
    return pretrained(options, auto_class=auto_class, config=load_config(options))


def _write_tokenizer_of_base(origin: Origin, folder: Path, job: ExportJob) -> None:
    from finetune.modeling.loading import load_tokenizer

    try:
        tokenizer_files.TokenizerFiles(load_tokenizer(job.model(origin.path))).write(folder)
    except UsageError:
        logger.warning("Neither %s nor its base model has a tokenizer, so the export has none.", origin.path)


def _as_stored(folder_format: FolderFormat, tensors: Iterable[tuple[str, Tensor]]) -> Iterator[dict[str, Tensor]]:
    """Yield each of the format's groups, converted for storage, as soon as all its tensors have arrived."""
    group_of = {name: tuple(group) for group in folder_format.groups() for name in group}
    waiting: dict[tuple[str, ...], dict[str, Tensor]] = defaultdict(dict)
    for name, tensor in tensors:
        if group := group_of.get(name):
            waiting[group][name] = tensor
            if len(waiting[group]) == len(group):
                yield folder_format.to_stored(waiting.pop(group))
    # The base model's files may lack a buffer of a group, which then keeps its module's own value.
    yield from map(folder_format.to_stored, waiting.values())


def _refusing_fp16_overflow(groups: Iterable[dict[str, Tensor]]) -> Iterator[dict[str, Tensor]]:
    for group in groups:
        for key, tensor in group.items():
            if tensor.dtype == torch.float16 and tensor.numel() and torch.stack(tensor.aminmax()).isinf().any():
                raise UsageError(f"{key} has values too large for float16. Pass --dtype bfloat16.")
        yield group


def _shard_bytes(job: ExportJob, model_bytes: int) -> int:
    least, most = _SHARD_BYTES
    usual = min(max(model_bytes / _SHARDS, least), most)
    return int(usual if job.max_shard_megabytes is None else job.max_shard_megabytes * 1e6)


def _respell(folder: Path) -> None:
    """The files may be as transformers 5 writes them, which version 4 misreads."""
    for name, respelled in (
        (config_file.FILE_NAME, config_file.with_older_keys),
        (tokenizer_files.CONFIG_FILE, tokenizer_files.with_older_keys),
    ):
        if (path := folder / name).exists():
            content = load_json(path.read_bytes())
            if (new := respelled(content)) != content:
                atomic.write_json(path, new)


def _copy(source: Path, folder: Path, patterns: Iterable[str]) -> None:
    """Copy by name, since a run's folder also holds its history, and perhaps predictions on private data."""
    for path in {path for pattern in patterns for path in source.glob(pattern) if not is_unlisted(path)}:
        if path.is_dir():
            shutil.copytree(path, folder / path.name)
        else:
            shutil.copyfile(path, folder / path.name)


@contextmanager
def _staging(target: Path) -> Iterator[Path]:
    scratch = target.with_name(atomic.scratch_name(target.name))
    try:
        scratch.mkdir(parents=True)
    except OSError as error:
        raise UsageError(f"--output_dir {target}: {error.strerror}.") from error
    try:
        with atomic.writing(str(target)):
            yield scratch
            for path in scratch.rglob("*"):
                atomic.sync(path)
            atomic.publish(scratch, target)
    finally:
        shutil.rmtree(scratch, ignore_errors=True)

"""Fills the exported folder with the GGUF file and its Modelfile."""

import json
import logging
import shutil
from collections.abc import Callable
from pathlib import Path

import gguf
import torch

from engines.distributed.world import World
from engines.errors import UsageError
from engines.models import tokenizer_files
from engines.system import atomic
from finetune.commands.export.flags import GGUF_FILE, ExportJob
from finetune.commands.export.gguf import llama_cpp
from finetune.commands.export.gguf.architectures import architecture_of
from finetune.commands.export.gguf.chat import ChatFormat
from finetune.commands.export.gguf.modelfile import modelfile
from finetune.commands.export.gguf.vocabulary import Vocabulary
from finetune.commands.export.gguf.writing import FILE_TYPES, Weights, write_file
from finetune.commands.export.origin import Origin
from finetune.modeling.causal_lm import is_causal_lm
from finetune.modeling.loading import load_config, load_generation_config, load_tokenizer
from finetune.modeling.sources import pretrained

logger = logging.getLogger(__name__)


def write_gguf(origin: Origin, folder: Path, job: ExportJob, write_merged: Callable[[Path], None]) -> None:
    """`write_merged` writes the model for transformers, which is what llama.cpp's converter reads."""
    options, name = job.model(origin.path), job.hub.hub_model_id or Path(job.output_dir).resolve().name
    config = None if origin.is_timm else load_config(options)
    if config is None or not is_causal_lm(config) or (origin.head is not None and not origin.head.generates):
        raise UsageError(f"--format gguf is for causal language models, and {origin.path} is not one. Leave it out.")
    chat = ChatFormat.of(load_tokenizer(options), load_generation_config(options, config))

    quantization = job.quantization or "bf16"
    quantizer = None if quantization in FILE_TYPES else llama_cpp.find_quantizer(job.llama_cpp_dir, quantization)
    path, stored_type = (folder / "unquantized.gguf", "bf16") if quantizer else (folder / GGUF_FILE, quantization)
    try:
        architecture, vocabulary = architecture_of(config), Vocabulary.recognise(chat)
    except llama_cpp.NeedsConverter as reason:
        converter = llama_cpp.find_converter(job.llama_cpp_dir, reason)
        logger.info("Converting with %s, because %s.", converter, reason)
        merged = folder / "merged"
        merged.mkdir()
        write_merged(merged)
        _put_template(chat.jinja_templates().get("default"), merged)
        llama_cpp.convert(converter, merged, path, stored_type, name)
        shutil.rmtree(merged)
        adds_bos = _adds_bos(path, chat)
    else:
        write_file(path, name, architecture, vocabulary, _weights(origin, job, config, stored_type), stored_type)
        adds_bos = chat.adds_bos
    if quantizer:
        llama_cpp.quantize(quantizer, path, folder / GGUF_FILE, quantization)
        path.unlink()
    if text := modelfile(chat, GGUF_FILE, adds_bos=adds_bos):
        (folder / "Modelfile").write_text(text, "utf-8")


def _put_template(template: str | None, folder: Path) -> None:
    """Some versions of the converter prefer the config's template, and others the file's."""
    for path in folder.glob("chat_template.*"):
        path.unlink()
    if template:
        (folder / "chat_template.jinja").write_text(template, "utf-8")
    config = folder / tokenizer_files.CONFIG_FILE
    atomic.write_json(config, json.loads(config.read_bytes()) | {"chat_template": template})


def _weights(origin: Origin, job: ExportJob, config: object, stored_type: str) -> Weights:
    source = pretrained(job.model(origin.path), config=config)
    if origin.adapter is None:
        handle = source.handle(seed=0)
        return Weights(handle.model, handle.tensors(World(torch.device("cpu"))))
    # peft takes seconds to import, and only a merge needs it.
    from engines.models.adapters.merging import merged_format, merged_tensors

    adapted = origin.adapted(source)
    # A sum is rounded only once. Where all is bf16, the large embeddings need no copy in fp32.
    is_bf16 = stored_type == "bf16" and adapted.dtype == torch.bfloat16
    return Weights(merged_format(adapted).model, merged_tensors(adapted, None if is_bf16 else torch.float32))


def _adds_bos(path: Path, chat: ChatFormat) -> bool:
    """What the converter wrote. If it wrote nothing, llama.cpp does as the tokenizer does."""
    field = gguf.GGUFReader(path).get_field(gguf.Keys.Tokenizer.ADD_BOS)
    return chat.adds_bos if field is None else field.contents()

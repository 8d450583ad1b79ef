"""`finetune generate MODEL`."""

import dataclasses
import functools
import importlib
import logging
import math
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from engines.distributed.launch import rank_info
from engines.errors import UsageError
from engines.options import check_options, option
from finetune.commands.trained_model import TrainedModelFlags
from finetune.console.table_output import added_columns, table_writer
from finetune.flags import parsing
from finetune.inputs.chat.options import parse_template_kwargs
from finetune.inputs.chat.records import BadRow, Message
from finetune.inputs.options import ReadingOptions
from finetune.modeling.options import DtypeName, dtype_named, quantisation_bits
from finetune.modeling.rope_options import RopeOptions

# torch and transformers are imported inside functions, so that `--help` stays fast.
if TYPE_CHECKING:
    from finetune.inputs.seq2seq.prompts import SourcePrompter
    from finetune.inputs.tokenising.prompt_files import Prompt
    from finetune.modeling.generation import GeneratedText, TextGenerator

logger = logging.getLogger(__name__)

_PROMPTS = "prompts"
_SOURCES = "encoder-decoders (by default, as the model was fine-tuned)"
_DECODING = "decoding (where no default is stated, the model's own setting applies)"
_CHAT_FLAGS = ("system_prompt", "chat_template", "chat_template_kwargs")


@dataclass(frozen=True, kw_only=True)
class DecodingOptions:
    max_new_tokens: int = option(512, "The most tokens in a completion.", group=_DECODING, at_least=1)
    temperature: float | None = option(
        None, "The sampling temperature. 0 is greedy decoding.", group=_DECODING, at_least=0
    )
    top_p: float | None = option(
        None, "Sample from the most likely tokens whose probabilities sum to this.", group=_DECODING, above=0
    )
    top_k: int | None = option(None, "Sample from this many of the most likely tokens.", group=_DECODING, at_least=1)
    repetition_penalty: float | None = option(None, "Above 1, discourage repeated tokens.", group=_DECODING, above=0)
    num_beams: int | None = option(
        None, "Above 1, search with this many beams.", group=_DECODING, at_least=1, at_most=1024
    )

    def __post_init__(self) -> None:
        check_options(self)
        if self.top_p is not None and self.top_p > 1:
            raise UsageError(f"--top_p must be at most 1, not {self.top_p}.")
        if self.temperature == 0 and (self.top_p or self.top_k):
            raise UsageError(
                "--temperature 0 does not sample, so --top_p and --top_k would do nothing. Leave them out."
            )

    def generate_kwargs(self) -> dict[str, Any]:
        """Return the options as keywords of transformers' `generate`."""
        given = {name: value for name, value in dataclasses.asdict(self).items() if value is not None}
        if self.temperature == 0:
            return given | {"do_sample": False, "temperature": 1.0}
        if given.keys() & {"temperature", "top_p", "top_k"}:
            return given | {"do_sample": True}
        return given


@dataclass(frozen=True, kw_only=True)
class SourceOptions:
    source_prefix: str | None = option(None, "Text to put before every prompt.", group=_SOURCES)
    source_lang: str | None = option(None, "The prompts' language.", group=_SOURCES)
    target_lang: str | None = option(None, "The language that a multilingual model writes in.", group=_SOURCES)
    max_source_length: int | None = option(
        None, "The most tokens in a prompt. A longer one is truncated, with a warning.", group=_SOURCES, at_least=2
    )

    def __post_init__(self) -> None:
        check_options(self)


@dataclass(frozen=True, kw_only=True)
class GenerateJob(TrainedModelFlags):
    """Complete a prompt or a file of prompts, or else chat. MODEL is a model, a run, a checkpoint or an adapter."""

    examples = 'finetune generate runs/chat --prompt "Where is my order?"'

    decoding: DecodingOptions
    reading: ReadingOptions
    rope: RopeOptions
    sources: SourceOptions

    dtype: DtypeName | None = option(
        None,
        "The dtype to compute in. Default: the stored one, or float32 if the device does not support it.",
        group="model",
    )
    load_in_4bit: bool = option(False, "Quantise the linear layers to 4-bit NF4.", group="model")
    load_in_8bit: bool = option(False, "Quantise the linear layers to 8 bits.", group="model")

    prompt: str | None = option(None, "The prompt to complete.", group=_PROMPTS)
    prompt_file: tuple[str, ...] = option(
        (), "Files of prompts: one per line, or rows in any format that training accepts.", group=_PROMPTS
    )
    prompt_column: str | None = option(
        None, "The column of prompts, if its name is not a standard one.", group=_PROMPTS
    )
    skip_bad_rows: bool = option(False, "Skip and count the rows that cannot be used.", group=_PROMPTS)
    system_prompt: str | None = option(None, "A system message for the chats that have none.", group=_PROMPTS)
    chat_template: str | None = option(
        None, "As for `finetune clm`. Default: the one that the model was trained with, if any.", group=_PROMPTS
    )
    chat_template_kwargs: str | None = option(
        None, "As for `finetune clm`. Default: those that the model was trained with, if any.", group=_PROMPTS
    )
    batch_size: int = option(8, "How many of a file's prompts to complete at once.", group=_PROMPTS, at_least=1)
    seed: int = option(42, "The random seed for sampling.", group=_DECODING, at_least=0, at_most=math.inf)

    def __post_init__(self) -> None:
        check_options(self)
        if self.model_name_or_path is None:
            raise UsageError("name the model first: finetune generate MODEL [flags].")
        if self.prompt is not None and self.prompt_file:
            raise UsageError("--prompt and --prompt_file are both set. Choose one.")
        if self.prompt_column and not self.prompt_file:
            raise UsageError("--prompt_column needs --prompt_file.")
        if self.load_in_4bit and self.load_in_8bit:
            raise UsageError("--load_in_4bit and --load_in_8bit are both set. Choose one.")


def main(argv: Sequence[str]) -> None:
    words = parsing.name_positionals(argv, "model_name_or_path")
    job = parsing.parse(GenerateJob, words, prog="finetune generate MODEL")
    if rank_info().size > 1:
        raise UsageError("finetune generate runs in one process. Start it without a launcher.")
    template_kwargs = parse_template_kwargs(job.chat_template_kwargs)
    from engines.models.rope_config import position_limit
    from finetune.inputs.clm.prompts import Prompter, read_prompts
    from finetune.inputs.readers import FileSplit
    from finetune.inputs.readers.paths import resolve
    from finetune.modeling.rope import load_extended

    config, tokenizer = load_extended(job.model, job.rope, max_length=None)
    prompter: Prompter | SourcePrompter
    read: Callable[..., list[Prompt]]
    if config.is_encoder_decoder:
        _refuse(job, "an encoder-decoder", {name: getattr(job, name) for name in _CHAT_FLAGS})
        prompter, settings = _source_prompter(job, config, tokenizer)
        read = prompter.read
    else:
        _refuse(job, "not an encoder-decoder", dataclasses.asdict(job.sources))
        prompter = Prompter(tokenizer, job.chat_template, job.system_prompt, position_limit(config), template_kwargs)
        read, settings = functools.partial(read_prompts, prompter=prompter), {}
    load = functools.partial(_load_generator, job, config, tokenizer, settings)
    if job.prompt_file:
        files = resolve(job.prompt_file, flag="--prompt_file", any_suffix=bool(job.reading.file_format))
        prompts = read(FileSplit(files, job.reading), column=job.prompt_column, skip_bad_rows=job.skip_bad_rows)
        _complete_all(prompts, load(), job.batch_size)
    elif job.prompt is not None:
        try:
            ids = prompter.of_text(job.prompt)
        except BadRow as error:
            raise UsageError(f"--prompt: {error}") from None
        _stream(ids, load())
    else:
        _chat(
            prompter.of_text, prompter.of_chat if isinstance(prompter, Prompter) and prompter.template else None, load()
        )


def _refuse(job: GenerateJob, kind_of_model: str, flags: Mapping[str, Any]) -> None:
    if given := [name for name, value in flags.items() if value is not None]:
        raise UsageError(f"--{given[0]} is set, but {job.model_name_or_path} is {kind_of_model}. Leave it out.")


def _source_prompter(job: GenerateJob, config: Any, tokenizer: Any) -> tuple["SourcePrompter", dict[str, int]]:
    """Also return the settings of `generate` for a target language other than the one that the model was saved with."""
    from finetune.inputs.seq2seq.encoding import Side, is_multilingual, set_languages
    from finetune.inputs.seq2seq.examples import MaxLengths
    from finetune.inputs.seq2seq.prompts import SourcePrompter
    from finetune.modeling.seq2seq import SourceFormat, check_seq2seq, first_token_settings

    check_seq2seq(job.model, config)
    flags = dataclasses.asdict(job.sources)
    flags["max_length"] = flags.pop("max_source_length")
    if not is_multilingual(tokenizer):
        _refuse(
            job,
            "not a model with language tokens; T5 is told by --source_prefix",
            {"target_lang": flags["target_lang"]},
        )
    trained = SourceFormat.recorded_in(config)
    wanted = trained.overridden_by(flags)
    set_languages(tokenizer, wanted.source_lang, wanted.target_lang)
    max_length = MaxLengths.of(wanted.max_length, None, config).source
    side = Side(tokenizer, max_length, is_target=False, prefix=wanted.source_prefix or "")
    settings = {} if wanted.target_lang == trained.target_lang else first_token_settings(tokenizer)
    return SourcePrompter(side, wanted.source_lang, wanted.source_column), settings


def _load_generator(job: GenerateJob, config: Any, tokenizer: Any, settings: Mapping[str, Any]) -> "TextGenerator":
    from engines.distributed.world import one_device
    from engines.system.seeds import seed_all
    from finetune.modeling.generation import load_generator

    dtype = dtype_named(job.dtype) if job.dtype else None
    bits = quantisation_bits(job.load_in_4bit, job.load_in_8bit)
    generator = load_generator(
        job.model, config, tokenizer, {**job.decoding.generate_kwargs(), **settings}, dtype, bits
    )
    seed_all(one_device().device, job.seed, "generation")
    return generator


def _complete_all(prompts: list["Prompt"], generator: "TextGenerator", batch_size: int) -> None:
    from tqdm import tqdm

    completions = generator.complete((prompt.ids for prompt in prompts), batch_size)
    shows_progress = sys.stderr.isatty() and not sys.stdout.isatty()
    truncated = 0
    own = list(dict.fromkeys(name for prompt in prompts for name in prompt.fields))
    text, reason = added_columns(("generated", "finish_reason"), own)
    with table_writer(None, "json", [*own, text, reason]) as write:
        progress = tqdm(prompts, unit=" prompts", disable=not shows_progress)
        for prompt, completion in zip(progress, completions, strict=True):
            write({**prompt.fields, text: completion.text, reason: "stop" if completion.is_finished else "length"})
            truncated += not completion.is_finished
    if truncated:
        logger.warning(
            "%d of %d completions were cut off by --max_new_tokens or the model's limit.", truncated, len(prompts)
        )


def _stream(prompt: list[int], generator: "TextGenerator") -> "GeneratedText":
    completion = generator.stream(prompt)
    if not completion.is_finished:
        logger.warning("The completion was cut off by --max_new_tokens or the model's limit.")
    return completion


def _chat(
    of_text: Callable[[str], list[int]],
    of_chat: Callable[[list[Message]], list[int]] | None,
    generator: "TextGenerator",
) -> None:
    if of_chat is None:
        logger.info("No chat template is in use, so each line is a prompt by itself.")
    history: list[Message] = []
    for line in _input_lines():
        if line.strip() == "/clear":
            history = []
            continue
        chat = [*history, {"role": "user", "content": line}]
        try:
            ids = of_text(line) if of_chat is None else of_chat(chat)
        except BadRow as error:
            if not sys.stdin.isatty():
                raise UsageError(str(error)) from None
            logger.warning("%s /clear starts a new chat.", error)
            continue
        try:
            history = [*chat, {"role": "assistant", "content": _stream(ids, generator).text}]
        except KeyboardInterrupt:
            if not sys.stdin.isatty():
                raise
            print()
            logger.info("Stopped. That turn is left out of the chat.")


def _input_lines() -> Iterator[str]:
    is_interactive = sys.stdin.isatty()
    if is_interactive:
        # Importing it gives `input` line editing and a history. Some builds of Python lack it.
        with suppress(ImportError):
            importlib.import_module("readline")
        logger.info("/clear starts a new chat, Ctrl-C stops a completion, and /exit or Ctrl-D ends.")
    with suppress(EOFError):
        while (line := input("> " if is_interactive else "")).strip() != "/exit":
            if line.strip():
                yield line

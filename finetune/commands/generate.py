"""`finetune generate MODEL`."""

import dataclasses
import importlib
import logging
import math
import sys
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from engines.distributed.launch import rank_info
from engines.errors import UsageError
from engines.options import check_options, option
from finetune.commands.trained_model import OnTrainedModel
from finetune.console.table_output import added_columns, table_writer
from finetune.flags import parsing
from finetune.inputs.chat.records import BadRow, Message
from finetune.inputs.clm.options import parse_template_kwargs
from finetune.inputs.options import ReadingOptions
from finetune.modeling.options import DtypeName, dtype_named

# torch and transformers are imported where they are needed, so that `--help` is answered at once.
if TYPE_CHECKING:
    from finetune.inputs.clm.prompts import Prompt, Prompter
    from finetune.modeling.generation import Answer, TextGenerator

logger = logging.getLogger(__name__)

_PROMPTS = "prompts"
_DECODING = "decoding (where no default is stated, the model's own setting applies)"


@dataclass(frozen=True, kw_only=True)
class Decoding:
    max_new_tokens: int = option(512, "The most tokens in an answer.", group=_DECODING, at_least=1)
    temperature: float | None = option(None, "0 always takes the likeliest token.", group=_DECODING, at_least=0)
    top_p: float | None = option(
        None, "Sample from the likeliest tokens that add up to this.", group=_DECODING, above=0
    )
    top_k: int | None = option(None, "Sample from this many of the likeliest tokens.", group=_DECODING, at_least=1)
    repetition_penalty: float | None = option(None, "Above 1, discourage repeated tokens.", group=_DECODING, above=0)

    def __post_init__(self) -> None:
        check_options(self)
        if self.top_p is not None and self.top_p > 1:
            raise UsageError(f"--top_p must be at most 1, not {self.top_p}.")
        if self.temperature == 0 and (self.top_p or self.top_k):
            raise UsageError(
                "--temperature 0 does not sample, so --top_p and --top_k would do nothing. Leave them out."
            )

    def choices(self) -> dict[str, Any]:
        """As keywords of transformers' `generate`."""
        given = {name: value for name, value in dataclasses.asdict(self).items() if value is not None}
        if self.temperature == 0:
            return given | {"do_sample": False, "temperature": 1.0}
        return given | ({"do_sample": True} if given.keys() & {"temperature", "top_p", "top_k"} else {})


@dataclass(frozen=True, kw_only=True)
class Generation(OnTrainedModel):
    """Answer a prompt or a file of them, or with neither, chat. MODEL is a model, a run, a checkpoint or an adapter."""

    decoding: Decoding
    reading: ReadingOptions

    dtype: DtypeName | None = option(
        None,
        "What to compute in. Default: as stored, or float32 on a device with no instructions for that.",
        group="model",
    )
    load_in_4bit: bool = option(False, "Keep the linear layers in 4-bit NF4.", group="model")
    load_in_8bit: bool = option(False, "Keep the linear layers in 8 bits.", group="model")

    prompt: str | None = option(None, "The text to answer.", group=_PROMPTS)
    prompt_file: tuple[str, ...] = option(
        (), "Files of prompts: one a line, or rows in a shape that training takes.", group=_PROMPTS
    )
    prompt_column: str | None = option(None, "The column of prompts, if it has no usual name.", group=_PROMPTS)
    skip_bad_rows: bool = option(False, "Leave out and count the rows that cannot be used.", group=_PROMPTS)
    system_prompt: str | None = option(None, "A system turn for the chats that have none.", group=_PROMPTS)
    chat_template: str | None = option(
        None, "As for `finetune clm`. Default: the one that the model was trained with, if any.", group=_PROMPTS
    )
    chat_template_kwargs: str | None = option(
        None, "As for `finetune clm`. Default: those that the model was trained with, if any.", group=_PROMPTS
    )
    batch_size: int = option(8, "The prompts of a file to answer at once.", group=_PROMPTS, at_least=1)
    seed: int = option(42, "Decides the sampled tokens.", group=_DECODING, at_least=0, at_most=math.inf)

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
    named = ["--model_name_or_path"] if argv and not argv[0].startswith("-") else []
    job = parsing.parse(Generation, [*named, *argv], prog="finetune generate MODEL")
    if rank_info().size > 1:
        raise UsageError("finetune generate runs in one process. Start it without a launcher.")
    template_kwargs = parse_template_kwargs(job.chat_template_kwargs)
    from finetune.inputs.clm.prompts import Prompter, read_prompts
    from finetune.inputs.readers import FileSplit
    from finetune.inputs.readers.paths import resolve
    from finetune.modeling.loading import load_config, load_tokenizer, position_limit

    config, tokenizer = load_config(job.model), load_tokenizer(job.model)
    prompter = Prompter(tokenizer, job.chat_template, job.system_prompt, position_limit(config), template_kwargs)
    if job.prompt_file:
        files = resolve(job.prompt_file, flag="--prompt_file", any_suffix=bool(job.reading.file_format))
        split = FileSplit(files, job.reading)
        prompts = read_prompts(split, prompter, column=job.prompt_column, skip_bad_rows=job.skip_bad_rows)
        _answer_all(prompts, _answerer(job, config, tokenizer), job.batch_size)
    elif job.prompt is not None:
        try:
            ids = prompter.of_text(job.prompt)
        except BadRow as fault:
            raise UsageError(f"--prompt: {fault}") from None
        _say(ids, _answerer(job, config, tokenizer))
    else:
        _chat(prompter, _answerer(job, config, tokenizer))


def _answerer(job: Generation, config: Any, tokenizer: Any) -> "TextGenerator":
    from engines.distributed.world import one_device
    from engines.system.seeds import seed_all
    from finetune.modeling.generation import load_generator

    dtype = dtype_named(job.dtype) if job.dtype else None
    bits = 4 if job.load_in_4bit else 8 if job.load_in_8bit else None
    answerer = load_generator(job.model, config, tokenizer, job.decoding.choices(), dtype, bits)
    seed_all(one_device().device, job.seed, "generation")
    return answerer


def _answer_all(prompts: list["Prompt"], answerer: "TextGenerator", batch_size: int) -> None:
    from tqdm import tqdm

    answers = answerer.answers((prompt.ids for prompt in prompts), batch_size)
    is_watched = sys.stderr.isatty() and not sys.stdout.isatty()
    cut = 0
    own = list(dict.fromkeys(name for prompt in prompts for name in prompt.fields))
    text, reason = added_columns(("generated", "finish_reason"), own)
    with table_writer(None, "json", [*own, text, reason]) as write:
        for prompt, answer in zip(tqdm(prompts, unit=" prompts", disable=not is_watched), answers, strict=True):
            write({**prompt.fields, text: answer.text, reason: "stop" if answer.is_whole else "length"})
            cut += not answer.is_whole
    if cut:
        logger.warning("%d of %d answers were cut off by --max_new_tokens or the model's limit.", cut, len(prompts))


def _say(prompt: list[int], answerer: "TextGenerator") -> "Answer":
    answer = answerer.streamed(prompt)
    if not answer.is_whole:
        logger.warning("The answer was cut off by --max_new_tokens or the model's limit.")
    return answer


def _chat(prompter: "Prompter", answerer: "TextGenerator") -> None:
    if prompter.template is None:
        logger.info("No chat template is in use, so each line is a prompt by itself.")
    history: list[Message] = []
    for line in _typed_lines():
        if line.strip() == "/clear":
            history = []
            continue
        chat = [*history, {"role": "user", "content": line}]
        try:
            ids = prompter.of_text(line) if prompter.template is None else prompter.of_chat(chat)
        except BadRow as fault:
            if not sys.stdin.isatty():
                raise UsageError(str(fault)) from None
            logger.warning("%s /clear starts a new chat.", fault)
            continue
        try:
            history = [*chat, {"role": "assistant", "content": _say(ids, answerer).text}]
        except KeyboardInterrupt:
            if not sys.stdin.isatty():
                raise
            print()
            logger.info("Stopped. That turn is left out of the chat.")


def _typed_lines() -> Iterator[str]:
    is_typed = sys.stdin.isatty()
    if is_typed:
        # Importing it gives `input` line editing and a history. Some builds of Python lack it.
        with suppress(ImportError):
            importlib.import_module("readline")
        logger.info("/clear starts a new chat, Ctrl-C stops an answer, and /exit or Ctrl-D ends.")
    with suppress(EOFError):
        while (line := input("> " if is_typed else "")).strip() != "/exit":
            if line.strip():
                yield line

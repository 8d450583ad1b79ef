"""Sample completions by a run's final model, for its report and for the end of the sample run."""

import gc
import itertools
import logging
import textwrap
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch

from engines import Result
from engines.distributed.launch import launched_rank
from engines.distributed.world import one_device
from engines.reporting.report.page import leave_report
from engines.storage.run_folder import COMPLETIONS_FILE, RunFolder
from engines.system import atomic, memory
from engines.system.terminal import printable
from finetune.inputs.chat.template import choose_template
from finetune.inputs.mixing import ranges_of
from finetune.inputs.tokenising.splits import Examples
from finetune.modeling.generation import load_generator
from finetune.modeling.loading import load_config
from finetune.modeling.options import ModelOptions

logger = logging.getLogger(__name__)

_COMPLETION_TOKENS = 64
_SHOWN_TOKENS = 2 * _COMPLETION_TOKENS
_CANDIDATES = 100
_SHARE_OF_FREE_MEMORY = 0.7

SplitExample = Callable[[Mapping[str, Any]], tuple[list[int], list[int]] | None]
"""Returns an example's prompt and the completion that it teaches, or None if it teaches none."""


def add_to_report(
    model: ModelOptions,
    result: Result,
    tokenizer: Any,
    examples: Examples[Any],
    *,
    count: int,
    split: SplitExample,
) -> list[dict[str, str]]:
    """On rank 0, complete the shortest of the first prompts. The model is already saved, so a failure only warns."""
    run = RunFolder(result.output_dir, one_device())
    if launched_rank() != 0 or not count or (run.path / COMPLETIONS_FILE).exists():
        return []
    name, data = ("training", examples.train) if examples.validation is None else ("validation", examples.validation)
    if not (pairs := _chosen(data, count, split)):
        return []
    prompts, expected = zip(*pairs, strict=True)
    try:
        _check_memory(result.metrics["total_parameters"], run.world.device)
        trained = replace(model, model_name_or_path=str(run.path), model_revision=None)
        texts = zip(prompts, _complete(trained, tokenizer, prompts), expected, strict=True)
        samples = [
            {
                "prompt": tokenizer.decode(prompt),
                "generated": completion,
                "expected": tokenizer.decode(ids[:_SHOWN_TOKENS]),
            }
            for prompt, completion, ids in texts
        ]
        atomic.write_json(run.path / COMPLETIONS_FILE, {"set": name, "samples": samples})
    except Exception as error:  # noqa: BLE001
        logger.warning("The report has no sample completions: %s", str(error).partition("\n")[0])
        return []
    leave_report(run)
    return samples


def print_before_and_after(base: ModelOptions, sample: Mapping[str, str], tokenizer: Any) -> None:
    """Print how the base model and the fine-tuned model complete one held-out prompt."""
    (before,) = _complete(base, tokenizer, [tokenizer.encode(sample["prompt"], add_special_tokens=False)])
    print()
    _print_field("Prompt", _as_typed(sample["prompt"], tokenizer))
    _print_field("Before", before)
    _print_field("After", sample["generated"])


def _chosen(data: Any, count: int, split: SplitExample) -> list[tuple[list[int], list[int]]]:
    """The shortest of the first prompts, from each source or validation file in turn."""
    by_part = []
    for part in ranges_of(data):
        usable = filter(None, (split(data[index]) for index in part))
        by_part.append(sorted(itertools.islice(usable, max(_CANDIDATES, count)), key=lambda pair: len(pair[0])))
    return [pair for turn in itertools.zip_longest(*by_part) for pair in turn if pair is not None][:count]


def _as_typed(prompt: str, tokenizer: Any) -> str:
    """Remove what the chat template put around a user's message, or else the token that ends a source."""
    template = choose_template(None, tokenizer)
    assert template is not None
    opening, closing = template.render(tokenizer, [{"role": "user", "content": "\0"}], prompt=True).split("\0")
    return prompt.removeprefix(opening).removesuffix(closing).removesuffix(tokenizer.eos_token)


def _print_field(title: str, text: str) -> None:
    print(textwrap.fill(printable(text), 100, initial_indent=f"{title + ':':8}", subsequent_indent=" " * 8), flush=True)


def _complete(model: ModelOptions, tokenizer: Any, prompts: Sequence[list[int]]) -> list[str]:
    greedy = {"max_new_tokens": _COMPLETION_TOKENS, "do_sample": False}
    completions = load_generator(model, load_config(model), tokenizer, greedy).complete(prompts, batch_size=8)
    return [completion.text + ("" if completion.is_finished else "…") for completion in completions]


def _check_memory(parameters: int, device: torch.device) -> None:
    gc.collect()
    if device.type == "cuda":
        torch.cuda.empty_cache()
    if parameters * (2 if device.type == "cuda" else 4) > _SHARE_OF_FREE_MEMORY * memory.memory_info(device).free:
        raise MemoryError("the unsharded model would not fit on one device.")

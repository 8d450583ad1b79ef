"""What the causal-LM job adds when it runs with no model and no data named."""

import logging
import textwrap
from typing import Any

import torch
from transformers import AutoModelForCausalLM

from engines import Result
from engines.launch import launched_rank
from finetune.jobs.clm import ClmJob

logger = logging.getLogger(__name__)

_ANSWER_TOKENS = 48


def announce(job: ClmJob) -> None:
    logger.info(
        "This is the sample run: %s learns a help desk's manner from a small model-written set. "
        "For a run of your own, pass --model_name_or_path and --train_file.",
        job.model.model_name_or_path,
    )


def show_answers(job: ClmJob, result: Result, tokenizer: Any, held_out: Any) -> None:
    """Answer the first held-out prompt with the model as it was, and as it is now."""
    if launched_rank() != 0:
        return
    example = held_out[0]
    # Whatever the flags made of the labels, the prompt ends where the chat template opens the answer.
    opening = tokenizer.apply_chat_template(
        [{"role": "user", "content": "\0"}], add_generation_prompt=True, tokenize=False
    )
    before_question, after_question = opening.split("\0")
    text = tokenizer.decode(example["input_ids"])
    prompt = text[: text.rindex(after_question) + len(after_question)]
    ids = tokenizer(prompt, add_special_tokens=False, return_tensors="pt")
    base = AutoModelForCausalLM.from_pretrained(job.model.model_name_or_path, cache_dir=job.model.cache_dir)
    print()
    _show("Prompt", prompt.removeprefix(before_question).removesuffix(after_question))
    models: dict[str, Any] = {"Before": base, "After": result.model}
    for title, model in models.items():
        with torch.no_grad():
            output = model.float().generate(**ids, max_new_tokens=_ANSWER_TOKENS, do_sample=False)
        _show(title, tokenizer.decode(output[0, ids["input_ids"].shape[1] :], skip_special_tokens=True))


def _show(title: str, text: str) -> None:
    print(textwrap.fill(text, 100, initial_indent=f"{title + ':':8}", subsequent_indent=" " * 8), flush=True)

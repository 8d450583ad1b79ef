"""What the causal-LM job adds when it runs with no model and no data named."""

import logging
import textwrap
from collections.abc import Mapping
from typing import Any

from engines.system.terminal import printable
from finetune.inputs.chat.template import choose_template
from finetune.jobs.clm.flags import ClmJob
from finetune.jobs.clm.samples import answers_of

logger = logging.getLogger(__name__)


def announce(job: ClmJob) -> None:
    logger.info(
        "This is the sample run: %s learns a help desk's manner from a small model-written set. "
        "For a run of your own, pass --model_name_or_path and --train_file.",
        job.model.model_name_or_path,
    )


def show_change(job: ClmJob, sample: Mapping[str, str], tokenizer: Any) -> None:
    """A held-out prompt's answer by the model as it was, beside that by the model as it is now."""
    (before,) = answers_of(job.model, tokenizer, [tokenizer.encode(sample["prompt"], add_special_tokens=False)])
    template = choose_template(None, tokenizer)
    assert template is not None
    chat = template.render(tokenizer, [{"role": "user", "content": "\0"}], prompt=True)
    opening, closing = chat.split("\0")
    print()
    _show("Prompt", sample["prompt"].removeprefix(opening).removesuffix(closing))
    _show("Before", before)
    _show("After", sample["generated"])


def _show(title: str, text: str) -> None:
    print(textwrap.fill(printable(text), 100, initial_indent=f"{title + ':':8}", subsequent_indent=" " * 8), flush=True)

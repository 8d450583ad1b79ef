"""One class's tiny model and examples in a folder, and the fine-tuning runs on them."""

import functools
import logging
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from logging.handlers import BufferingHandler
from pathlib import Path
from types import ModuleType

from benchmarks.models import classes, reference
from benchmarks.models.tiny import save_tiny_model, word_tokenizer
from finetune import classify, clm

_PLAIN_SGD = {
    "optim": "sgd",
    "learning_rate": reference.LEARNING_RATE,
    "lr_scheduler_type": "constant",
    "global_batch_size": reference.BATCH_SIZE,
    "max_steps": reference.STEPS,
    "shuffle": "false",
    "bf16": "false",
    "save_steps": 0,
}


@dataclass(frozen=True)
class Case:
    class_name: str
    folder: Path

    @property
    def base(self) -> Path:
        return self.folder / "base"

    @property
    def tokenizer(self) -> Path:
        """A folder of its own: beside some models' configs, `AutoTokenizer` would load it as that model's class."""
        return self.folder / "tokenizer"

    @property
    def data(self) -> Path:
        return self.folder / "examples.jsonl"

    @functools.cached_property
    def reference(self) -> reference.Reference:
        model, _ = reference.load(self.class_name, self.base)
        return reference.train(model, reference.examples_for(self.class_name))

    def write_files(self) -> None:
        save_tiny_model(self.class_name, self.base)
        word_tokenizer().save_pretrained(self.tokenizer)
        reference.write_examples(self.class_name, self.data)

    def fine_tune(self, run: str, **flags: object) -> Path:
        """Run `finetune clm` or `finetune classify`, on every rank. Return the run's folder."""
        files = {"model_name_or_path": self.base, "train_file": self.data, "output_dir": self.folder / run}
        job: ModuleType = clm
        own: dict[str, object] = {"sample_answers": 0}
        if classes.is_classifier(self.class_name):
            job, own = classify, {"tokenizer_name": self.tokenizer}
        job.main([f"--{name}={value}" for name, value in (files | _PLAIN_SGD | own | flags).items()])
        return self.folder / run


@contextmanager
def logged_messages() -> Iterator[list[str]]:
    """Yield a list that holds what `engines` logged within the block, once the block has ended."""
    logger, handler = logging.getLogger("engines"), BufferingHandler(capacity=10_000)
    messages: list[str] = []
    logger.addHandler(handler)
    try:
        yield messages
    finally:
        logger.removeHandler(handler)
        messages += [record.getMessage() for record in handler.buffer]

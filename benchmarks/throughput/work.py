"""The workload of a run, and its result."""

import json
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

LEARNING_RATE = 2e-5

Rows = list[dict[str, Any]]


@dataclass(frozen=True)
class Work:
    """`steps` steps of `batch` examples, in file order. `data` are the job's flags that name the file."""

    job: str
    model: str
    data: Mapping[str, Any]
    batch: int
    steps: int
    epochs: int = 1
    zero2: bool = True
    lora_r: int | None = None
    bf16: bool = False
    rows: Rows = field(default_factory=list, repr=False)
    """The examples as ds-finetune tokenises them. The baselines get the same tokens."""

    @property
    def tokens(self) -> int:
        return self.epochs * sum(len(row["input_ids"]) for row in self.rows)

    def flags(self) -> dict[str, Any]:
        flags = {"model_name_or_path": self.model, **self.data, "max_train_samples": self.batch * self.steps}
        flags |= {"global_batch_size": self.batch, "num_train_epochs": self.epochs, "shuffle": False, "bf16": self.bf16}
        flags |= {"learning_rate": LEARNING_RATE, "lr_scheduler_type": "constant", "save_steps": 0}
        flags |= {"deepspeed": "zero2"} if self.zero2 else {}
        return flags | ({"use_peft": True, "lora_r": self.lora_r, "lora_alpha": self.lora_r} if self.lora_r else {})


@dataclass(frozen=True)
class Run:
    """`seconds` are from the first step's start to the last one's end, and `ended` is the time of that end."""

    seconds: float
    ended: float
    peak_bytes: int
    losses: list[float]


def tokenised(work: Work) -> Rows:
    from finetune.modeling.loading import load_config, load_tokenizer

    words = [f"--{name}={value}" for name, value in work.flags().items()]
    if work.job == "clm":
        from finetune.inputs.clm.examples import load_clm_examples
        from finetune.jobs.clm.flags import ClmJob

        job = ClmJob.parse(words, "clm")
        train: Any = load_clm_examples(
            job.data, load_tokenizer(job.model), model_limit=None, cache_dir=None, seed=0
        ).train
    else:
        from finetune.jobs.classify.flags import ClassifyJob
        from finetune.jobs.classify.setup import examples_for

        other = ClassifyJob.parse(words, "classify")
        train = examples_for(other, load_config(other.model), load_tokenizer(other.model)).train
    rows = json.loads(json.dumps([train[index] for index in range(len(train))], default=lambda value: value.tolist()))
    assert len(rows) == work.batch * work.steps, f"the file has only {len(rows)} rows"
    return rows

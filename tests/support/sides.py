"""An edge and a cloud, each a process of its own that runs `finetune split`, on a tiny encoder."""

import threading
import time
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path

from transformers import AutoModelForSequenceClassification, AutoTokenizer

from engines.split.address import reserved_on_loopback
from tests.support import classifiers
from tests.support.ranks import Ranks
from tests.support.tickets import TEAMS, tickets, write_csv

LR = 0.05
PLAIN = ["--optim", "sgd", "--learning_rate", LR, "--lr_scheduler_type", "constant", "--shuffle", "false"]
PLAIN += ["--num_train_epochs", 2, "--max_grad_norm", 0.3]
AUTO = ["--resume_from_checkpoint", "auto"]
DROPOUT = {"hidden_dropout_prob": 0.1, "attention_probs_dropout_prob": 0.1}


@dataclass
class Setup:
    """A model of three layers, with a head, and ten rows to train it on, four a step."""

    folder: Path

    @classmethod
    def of(cls, folder, name="bert", **changes):
        classifiers.save_base(folder / "base", name)
        classifiers.classifier(name, num_hidden_layers=3, **changes).save_pretrained(folder / "base")
        write_csv(folder / "train.csv", tickets(10))
        write_csv(folder / "validation.csv", tickets(7, start=100))
        return cls(folder)

    @property
    def model(self):
        return ["--model_name_or_path", self.folder / "base"]

    @property
    def job(self):
        data = ["--train_file", self.folder / "train.csv", "--validation_file", self.folder / "validation.csv"]
        columns = ["--text_columns", "Customer Wrote", "--label_column", "Team"]
        return [*self.model, *data, *columns, "--global_batch_size", 4, "--bf16", "false"]

    def rows(self, count=10, start=0):
        tokenizer = AutoTokenizer.from_pretrained(self.folder / "base")
        table = tickets(count, start)[1:]
        return [{"input_ids": tokenizer.encode(row[1]), "labels": sorted(TEAMS).index(row[3])} for row in table]

    @contextmanager
    def started(self, name, *flags, cloud=(), before=(None, None), address=None, gpu=False):
        """The edge, which writes to `name`, and the cloud. `before` has a function for each to call first."""
        with ExitStack() as stack:
            both = ["--cloud_address", address or stack.enter_context(reserved_on_loopback()), "--ddp_timeout", 100]
            commands = (
                ["--role", "edge", *self.job, "--output_dir", self.folder / name, *both, *flags],
                ["--role", "cloud", *self.model, "--output_dir", self.folder / f"{name}-cloud", *both, *cloud],
            )
            yield [
                stack.enter_context(Ranks(1, _side, first, list(map(str, command)), gpu=gpu))
                for first, command in zip(before, commands, strict=True)
            ]

    def run(self, name, *flags, statuses=(0, 0), **keywords):
        """What the edge printed, and what the cloud did."""
        with self.started(name, *flags, **keywords) as sides:
            return ended(sides, statuses)


def ended(sides, statuses):
    found = tuple(side.outcomes()[0] for side in sides)
    outputs = [side.output() for side in sides]
    print(*outputs, sep="\n")
    assert found == tuple(statuses)
    assert not any("Traceback" in output for output in outputs)
    return outputs


def wait_for(path):
    give_up = time.monotonic() + 100
    while not path.exists():
        assert time.monotonic() < give_up, f"{path} did not appear"
        time.sleep(0.005)


def _side(first, words):
    from finetune import cli

    if first is not None:
        first()
    status = cli.main(["split", *words])
    # One that woke up later, while Python exits, would abort the process.
    assert not [thread for thread in threading.enumerate() if "_guarded" in thread.name]
    return status


def base_of(setup):
    return AutoModelForSequenceClassification.from_pretrained(setup.folder / "base")

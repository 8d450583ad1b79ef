"""What a job exchanges with `finetune plan` and `finetune predict`."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from torch import Tensor

from engines.data.dataset import Data
from engines.errors import UsageError
from engines.objectives.base import Objective
from finetune.inputs.labels.options import ClassifyDataOptions
from finetune.inputs.pairs.options import PairDataOptions
from finetune.inputs.rows import Row
from finetune.modeling.options import ModelOptions


@dataclass(frozen=True, kw_only=True)
class PlanWorkload:
    """What `finetune plan` needs to run one of the job's micro-batches without any data."""

    example: Callable[[int], Any]
    """Makes a dummy example with that many tokens."""
    objective_for: Callable[[Data], Objective]
    max_length: int | None = None
    """The tokens in the longest text. None if the examples are images."""
    pair_length: int | None = None
    """If an example is a pair of texts, the most tokens that it has in all."""
    target_length: int = 0
    """If a text comes with a target for a decoder, the most tokens in that. It is assumed no longer than its text."""
    image_shape: tuple[int, ...] = ()
    predicts_tokens: bool = False
    """Whether the loss takes logits over the vocabulary at each position."""
    positions: int | None = None
    """The longest text that the model takes as it is, if it has a limit."""
    is_extensible: bool = False
    """Whether the job can scale the model's RoPE to more positions."""

    @property
    def length_limit(self) -> int | None:
        """The most that `max_length` can be."""
        return None if self.is_extensible else self.positions

    def example_length(self, max_length: int) -> int:
        """Return the tokens of an example whose texts are that long."""
        return 2 * max_length if self.pair_length else max_length + min(max_length, self.target_length)


@dataclass(frozen=True, kw_only=True)
class PredictRequest:
    """The flags of `finetune predict` that say what to predict, and on which input."""

    model: ModelOptions
    files: tuple[str, ...]
    data: ClassifyDataOptions
    answers: PairDataOptions
    """How a reward model reads the rows."""
    max_length: int | None
    image_column: str | None
    data_dir: str | None
    threshold: float | None
    all_scores: bool
    chunk_rows: int
    """The most rows to hold in memory at once."""
    flags: Mapping[str, Any]
    """The flags that apply only to some kinds of model, by name. One that is not given is None, False or empty."""

    def accept_only(self, kind_of_model: str, *names: str) -> None:
        """Raise an error if one of `flags` is set that is not among `names`."""
        self.refuse(kind_of_model, **{name: value for name, value in self.flags.items() if name not in names})

    def refuse(self, kind_of_model: str, **flags: Any) -> None:
        """Raise an error if any of `flags`, which do not apply to this kind of model, is set."""
        for flag, value in flags.items():
            if value not in (None, ()) and value is not False:
                name = self.model.model_name_or_path
                raise UsageError(f"--{flag} is set, but {name} is {kind_of_model}. Leave it out.")

    def refuse_answer_columns(self) -> None:
        flags = ("prompt_column", "completion_column", "chosen_column")
        self.refuse("not a reward model", **{flag: getattr(self.answers, flag) for flag in flags})


class RowBatch(NamedTuple):
    """Some of the input's rows, and the examples of those that are usable."""

    rows: Sequence[Row]
    is_usable: Sequence[bool]
    examples: Any
    decode: Callable[[Any], Iterable[Iterable[Any]]]
    """From the predictions for all of `examples` to each usable row's values of the output columns."""

    @classmethod
    def of_logits(
        cls, rows: Sequence[Row], is_usable: Sequence[bool], examples: Any, values: Callable[[Tensor], Iterable[Any]]
    ) -> "RowBatch":
        """Each usable row has equally many examples, and `values` takes their logits, concatenated."""
        return cls(rows, is_usable, examples, lambda logits: map(values, logits.view(sum(is_usable), -1)))


@dataclass(frozen=True, kw_only=True)
class PredictionTask:
    """A model, its fully validated input, and the columns that it adds."""

    model: Any
    objective: Objective | None = None
    """It gives the predictions. By default they are a classifier's logits."""
    example: Any = None
    """For a classifier: any valid example, for the engine's start-up checks."""
    files: Sequence[Path]
    input_columns: Sequence[str]
    """Every column that any row has, spelled as in the files."""
    size: int
    chunks: Iterator[RowBatch]
    output_columns: Sequence[str]


def columns_and_size(rows: Iterable[Row]) -> tuple[list[str], int]:
    columns: dict[str, Any] = {}
    size = 0
    for row in rows:
        columns |= row.as_written
        size += 1
    return list(columns), size

"""The flags that say how questions and their contexts become examples."""

from dataclasses import dataclass
from typing import NamedTuple

from engines.errors import UsageError
from engines.options import option
from finetune.inputs.options import PredictedDataOptions, check_max_length

DEFAULT_MAX_LENGTH = 384
DEFAULT_DOC_STRIDE = 128

_COLUMNS = "columns (recognised by their names unless given)"


class WindowSizes(NamedTuple):
    max_length: int
    doc_stride: int


@dataclass(frozen=True, kw_only=True)
class QaDataOptions(PredictedDataOptions):
    max_length: int | None = option(
        None,
        "The most tokens in a question with one window of its context. A longer context gets more windows. Default: "
        f"as the model was trained here, or {DEFAULT_MAX_LENGTH}, or the model's limit if lower.",
        group="data",
        aliases=("max_seq_length",),
        at_least=8,
    )
    doc_stride: int | None = option(
        None,
        "How many tokens a window shares with the next. Default: as the model was trained here, or "
        f"{DEFAULT_DOC_STRIDE}, or a third of --max_length if lower.",
        group="data",
        at_least=0,
    )

    question_column: str | None = option(None, "The column of questions.", group=_COLUMNS)
    context_column: str | None = option(None, "The column of the texts that hold the answers.", group=_COLUMNS)
    answer_column: str | None = option(None, "The column of answers, as texts or as SQuAD has them.", group=_COLUMNS)

    def window_sizes(self, model_limit: int | None, trained: WindowSizes | None = None) -> WindowSizes:
        """The flags, with the sizes that the model was `trained` with, or else the usual ones, where none are given."""
        usual = trained.max_length if trained else DEFAULT_MAX_LENGTH
        max_length = self.max_length or min(usual, model_limit or usual)
        check_max_length(max_length, model_limit)
        if self.doc_stride is None:
            if trained and trained.max_length == max_length:
                return trained
            return WindowSizes(max_length, min(DEFAULT_DOC_STRIDE, max_length // 3))
        if self.doc_stride >= max_length:
            raise UsageError(
                f"--doc_stride {self.doc_stride} is the overlap of two windows, so it must be less than their "
                f"--max_length of {max_length}. Try {max_length // 3}."
            )
        return WindowSizes(max_length, self.doc_stride)

"""The flags that say which columns hold the words and their tags, and how a long text is divided."""

from dataclasses import dataclass

from engines.options import option
from finetune.inputs.options import PredictedDataOptions

_GROUP = "words and tags"


@dataclass(frozen=True, kw_only=True)
class TagDataOptions(PredictedDataOptions):
    text_column: str | None = option(
        None,
        "The column of words, or of texts that have spans. Default: tokens, words or text.",
        group=_GROUP,
        aliases=("text_column_name",),
    )
    label_column: str | None = option(
        None,
        "The column of tags, or of spans. Default: ner_tags, tags, spans, entities or a similar name.",
        group=_GROUP,
        aliases=("label_column_name",),
    )
    task_name: str = option(
        "ner", "Which tags to take where the data has several kinds: pos takes pos_tags, and so on.", group=_GROUP
    )
    class_file: str | None = option(
        None,
        "A file that names tags which are given as numbers: in order, one per line or as a JSON list.",
        group=_GROUP,
    )
    doc_stride: int | None = option(
        None,
        "The tokens that the windows of a text longer than --max_length share. Default: a quarter of a window.",
        group=_GROUP,
        aliases=("stride",),
        at_least=0,
    )
    label_all_tokens: bool = option(
        False, "Also train a word's later pieces on its tag, with I- for B-. Metrics still count words.", group=_GROUP
    )

    @property
    def expects_conll(self) -> bool:
        return True

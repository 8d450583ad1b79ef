"""The flags that say how rows become sources and targets."""

from dataclasses import dataclass

from engines.errors import UsageError
from engines.options import option
from finetune.inputs.options import PredictedDataOptions
from finetune.inputs.rows import column_key

DEFAULT_LENGTH = 1024

_GROUP = "sources and targets"
_LENGTH = f"Default: {DEFAULT_LENGTH:,}, or the model's limit if that is lower."


@dataclass(frozen=True, kw_only=True)
class Seq2SeqDataOptions(PredictedDataOptions):
    source_column: str | None = option(
        None, "The column of sources, if its name is not a standard one.", group=_GROUP, aliases=("text_column",)
    )
    target_column: str | None = option(
        None, "The column of targets, if its name is not a standard one.", group=_GROUP, aliases=("summary_column",)
    )
    source_prefix: str | None = option(
        None,
        'Text to put before every source, such as "summarize: " for T5. Default: the one that the model was '
        "fine-tuned with, if any.",
        group=_GROUP,
    )
    source_lang: str | None = option(
        None,
        "The sources' language: a key of `translation` or a column, and for a multilingual model its language code.",
        group=_GROUP,
    )
    target_lang: str | None = option(None, "The targets' language, as for --source_lang.", group=_GROUP)
    lang: str | None = option(None, "The language of both, as in a multilingual model's summaries.", group=_GROUP)
    max_length: int | None = option(
        None,
        f"The most tokens in a source. A longer one is truncated, with a warning. {_LENGTH}",
        group=_GROUP,
        aliases=("max_source_length", "max_seq_length"),
        at_least=2,
    )
    max_target_length: int | None = option(None, f"The same for a target. {_LENGTH}", group=_GROUP, at_least=2)

    def __post_init__(self) -> None:
        super().__post_init__()
        source, target = self.source_column, self.target_column
        if source and target and column_key(source) == column_key(target):
            raise UsageError(f'--source_column and --target_column both name "{source}". Name two columns.')

    @property
    def languages(self) -> tuple[str | None, str | None]:
        return self.source_lang or self.lang, self.target_lang or self.lang

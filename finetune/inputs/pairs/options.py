"""The flags that say how rows of preference data become examples."""

from dataclasses import dataclass
from typing import Literal

from engines.errors import UsageError
from engines.options import option
from finetune.inputs.chat.options import TEMPLATE_KWARGS_HELP, parse_template_kwargs
from finetune.inputs.options import DataOptions

DEFAULT_MAX_LENGTH = 1024

Form = Literal["pairs", "unpaired", "texts"]
"""What an example is: a prompt with two answers, a prompt with one labelled answer, or two complete texts."""

_COLUMNS = "columns (recognised by their names unless given)"
_CHATS = "chats and labels"


@dataclass(frozen=True, kw_only=True)
class PairDataOptions(DataOptions):
    max_length: int | None = option(
        None,
        f"The maximum number of tokens in a prompt and one answer. Default: {DEFAULT_MAX_LENGTH}, or the model's limit "
        "if lower.",
        group="data",
        aliases=("max_seq_length",),
        at_least=2,
    )

    prompt_column: str | None = option(None, "The column of prompts, as texts or messages.", group=_COLUMNS)
    chosen_column: str | None = option(None, "The column of preferred answers.", group=_COLUMNS)
    rejected_column: str | None = option(None, "The column of the other answers.", group=_COLUMNS)
    completion_column: str | None = option(None, "For KTO: the column of answers that have a label.", group=_COLUMNS)
    label_column: str | None = option(None, "For KTO: the column that is true for a desirable answer.", group=_COLUMNS)
    margin_column: str | None = option(
        None, "For a reward model: the column that says by how much the chosen answer should win.", group=_COLUMNS
    )

    chat_template: str | None = option(
        None,
        "A Jinja file, Jinja text, or a name: model, plain, chatml, alpaca, or none to join each prompt directly to "
        "its answers, as TRL does with texts. Default: the model's own, or plain if it has none. Texts stay joined for "
        "a model that was trained that way.",
        group=_CHATS,
    )
    chat_template_kwargs: str | None = option(None, TEMPLATE_KWARGS_HELP, group=_CHATS)

    def __post_init__(self) -> None:
        super().__post_init__()
        parse_template_kwargs(self.chat_template_kwargs)
        if bool(self.chosen_column) != bool(self.rejected_column):
            raise UsageError("--chosen_column and --rejected_column go together. Pass both.")
        for flag in ("completion_column", "label_column"):
            if self.chosen_column and getattr(self, flag):
                raise UsageError(f"--chosen_column and --{flag} name different shapes of data. Pass one of them.")

    def check_form(self, form: Form) -> None:
        """Refuse the column flags that examples of this form have no use for."""
        for flag in ("completion_column", "label_column"):
            if getattr(self, flag) and form != "unpaired":
                raise UsageError(
                    f"--{flag} is for `finetune dpo --loss_type kto`. Name the columns of a pair with --chosen_column "
                    "and --rejected_column."
                )
        if self.margin_column and form != "texts":
            raise UsageError("--margin_column is for `finetune reward`. Leave it out.")

"""The flags that say how text becomes a masked language model's examples, and how those are masked."""

from dataclasses import dataclass

from engines.errors import UsageError
from engines.options import check_options, option
from finetune.inputs.clm.options import TextDataOptions

DEFAULT_MAX_LENGTH = 1024

_MASKS = "masks"


@dataclass(frozen=True, kw_only=True)
class MlmDataOptions(TextDataOptions):
    max_length: int | None = option(
        None,
        f"The maximum number of tokens in an example. Default: {DEFAULT_MAX_LENGTH}, or the model's limit if lower.",
        group="data",
        aliases=("max_seq_length",),
        at_least=2,
    )
    line_by_line: bool = option(
        False,
        "Make each line of a text file, or each row, an example. By default texts are joined into full blocks.",
        group="data",
    )


@dataclass(frozen=True, kw_only=True)
class MaskingOptions:
    mlm_probability: float = option(
        0.15, "The share of the tokens that are predicted.", group=_MASKS, above=0, at_most=1
    )
    whole_word_mask: bool = option(
        False, "Choose words, and mask all of their tokens.", group=_MASKS, aliases=("whole_word_masking",)
    )
    mask_replace_prob: float = option(
        0.8, "The share of the chosen tokens that become the mask token.", group=_MASKS, at_least=0, at_most=1
    )
    random_replace_prob: float = option(
        0.1, "The share that become a random token. The rest stay as they are.", group=_MASKS, at_least=0, at_most=1
    )

    def __post_init__(self) -> None:
        check_options(self)
        if round(self.mask_replace_prob + self.random_replace_prob, 9) > 1:
            raise UsageError(
                f"--mask_replace_prob {self.mask_replace_prob:g} and --random_replace_prob "
                f"{self.random_replace_prob:g} add up to more than 1. Lower one of them."
            )

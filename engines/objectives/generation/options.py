"""The flags of generation during evaluation."""

from dataclasses import dataclass

from engines.options import check_options, option


@dataclass(frozen=True, kw_only=True)
class GenerationOptions:
    predict_with_generate: bool = option(
        False,
        "In each evaluation, also generate an answer to every example, without sampling, and score it against the "
        "example's own.",
        group="evaluation",
    )
    generation_max_length: int | None = option(
        None,
        "The most tokens in a generated answer, not counting its prompt. Default: twice the longest expected answer.",
        group="evaluation",
        at_least=2,
    )
    generation_num_beams: int | None = option(
        None,
        "The number of beams for --predict_with_generate. Default: that of the model's generation config, usually 1.",
        group="evaluation",
        aliases=("num_beams",),
        at_least=1,
        at_most=1024,
    )

    def __post_init__(self) -> None:
        check_options(self)

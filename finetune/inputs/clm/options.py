"""The flags that say how rows become a causal language model's examples."""

from dataclasses import dataclass

from engines.errors import UsageError
from engines.options import option
from finetune.inputs.chat.options import TEMPLATE_KWARGS_HELP, parse_template_kwargs
from finetune.inputs.options import DataOptions

DEFAULT_MAX_LENGTH = 4096

_COLUMNS = "columns (recognised by their names unless given)"
_LABELS = "chats and labels"


@dataclass(frozen=True, kw_only=True)
class TextDataOptions(DataOptions):
    """Where a language model's text is, whether it is causal or masked."""

    streaming: bool = option(
        False,
        "Read and tokenise the training data while training, from files, URLs or the Hub. It needs --max_steps.",
        group="data",
        aliases=("dataset_streaming",),
    )

    text_column: str | None = option(None, "The column of plain text.", group=_COLUMNS, aliases=("dataset_text_field",))
    messages_column: str | None = option(None, "The column that holds a list of messages.", group=_COLUMNS)
    prompt_column: str | None = option(None, "The column of prompts.", group=_COLUMNS)
    completion_column: str | None = option(None, "The column of completions of those prompts.", group=_COLUMNS)

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.streaming:
            self._check_streaming()
        if bool(self.prompt_column) != bool(self.completion_column):
            raise UsageError("--prompt_column and --completion_column go together. Pass both.")
        given = [flag for flag in ("text_column", "messages_column", "prompt_column") if getattr(self, flag)]
        if len(given) > 1:
            raise UsageError(f"--{given[0]} and --{given[1]} name different shapes of data. Pass one of them.")

    def _check_streaming(self) -> None:
        if self.validation_split_percentage is not None:
            raise UsageError(
                "--streaming cannot hold out a percentage of rows that it has not read. Set a shard aside as "
                "--validation_file, or pass --dataset_validation_split."
            )
        if self.max_train_samples is not None:
            raise UsageError(
                "--streaming reads several shards at once, so there are no first examples for --max_train_samples to "
                "keep. Limit the run with --max_steps, or name fewer files."
            )

    @property
    def streams_training_data(self) -> bool:
        return self.streaming


@dataclass(frozen=True, kw_only=True)
class ClmDataOptions(TextDataOptions):
    max_length: int | None = option(
        None,
        f"The maximum number of tokens in an example. Default: {DEFAULT_MAX_LENGTH}, or the model's limit if lower.",
        group="data",
        aliases=("max_seq_length", "block_size"),
        at_least=2,
    )
    group_texts: bool = option(False, "Join plain-text documents into blocks of --max_length tokens.", group="data")
    attend_across_documents: bool = option(
        False, "With --group_texts, let a document see those before it in its block, as in run_clm.py.", group="data"
    )

    chat_template: str | None = option(
        None,
        "A Jinja file, Jinja text, or a name: model, plain, chatml, alpaca, or none to join each prompt directly to "
        "its completion. Default: the model's own, or plain if it has none.",
        group=_LABELS,
    )
    chat_template_kwargs: str | None = option(None, TEMPLATE_KWARGS_HELP, group=_LABELS)
    train_on_prompt: bool = option(False, "Train on every token, not only on the completions.", group=_LABELS)
    assistant_only_loss: bool | None = option(
        None,
        "For chats: train only on the assistant's turns, or if false on every token. Default: true.",
        group=_LABELS,
    )
    completion_only_loss: bool | None = option(
        None,
        "For rows of a prompt and its completion: train only on the completion, or if false on the prompt too. "
        "Default: true.",
        group=_LABELS,
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        parse_template_kwargs(self.chat_template_kwargs)
        if self.attend_across_documents and not self.group_texts:
            raise UsageError("--attend_across_documents needs --group_texts, which puts documents in one block.")
        for flag in ("assistant_only_loss", "completion_only_loss"):
            if self.train_on_prompt and getattr(self, flag):
                raise UsageError(f"--train_on_prompt trains every token, and --{flag} only some. Leave one out.")

    def trains_every_token(self, *, is_chat: bool, is_pair: bool) -> bool:
        """As in TRL, a pair in a chat template is trained in full only if neither flag masks it."""
        if is_pair:
            is_unmasked = self.completion_only_loss is False and not (is_chat and self.assistant_only_loss)
        else:
            is_unmasked = is_chat and self.assistant_only_loss is False
        return self.train_on_prompt or is_unmasked

    @property
    def keeps_documents_apart(self) -> bool:
        """Whether an example may hold several documents that do not attend to each other."""
        return self.group_texts and not self.attend_across_documents

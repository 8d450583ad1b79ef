"""How other tools spell the things that a row can hold. To read another spelling, add it to the table."""

from collections.abc import Mapping
from typing import Any

SPELLINGS: dict[str, dict[str, tuple[str, ...]]] = {
    # For each place in a row: each meaning, and its spellings. Where several are present, the earliest is meant.
    "column": {
        "messages": ("messages", "conversations", "conversation"),
        "context": ("input", "context"),
        "system": ("system", "system_prompt"),
        "history": ("history",),
        "tools": ("tools", "functions"),
        "template_kwargs": ("chat_template_kwargs",),
        "kto_label": ("label", "kto_tag"),
        "chosen": ("chosen",),
        # NeMo and Megatron name the speakers whose turns are not trained.
        "masked_roles": ("mask",),
        "token_mask": (
            *("completion_mask", "assistant_masks", "assistant_mask", "label_mask"),
            *("loss_mask", "loss_masks", "loss_scale", "loss_weights"),
        ),
        "answer_start": ("answer_start_idx",),
        "sequence_starts": ("seq_start_id",),
        "sequence_lengths": ("seq_lengths",),
    },
    "role": {
        "system": ("system", "developer"),
        "user": ("user", "human"),
        "assistant": ("assistant", "gpt", "chatgpt", "model", "bot"),
        "tool": (
            *("tool", "tool_response", "tool_result", "function", "function_response"),
            *("observation", "observations", "ipython"),
        ),
        # LLaMA-Factory's calls are a turn of their own. ms-swift's belong to the assistant's turn before them.
        "calling_turn": ("function_call",),
        "added_call": ("tool_call",),
    },
    "message": {
        "role": ("role", "from"),
        "content": ("content", "value"),
        "tool_calls": ("tool_calls", "function_call"),
        "offsets": ("train_detail", "training_detail"),
        "reasoning_offsets": ("reasoning_train_detail", "reasoning_training_detail"),
    },
    # These go on to the template.
    "template_key": {
        "reasoning": ("reasoning_content", "reasoning", "thinking"),
        "source": ("name", "tool_call_id"),
    },
    # On a message, a part, a call or a range of offsets.
    "mask": {
        "switch": ("train", "training", "loss", "loss_mask", "step_loss_mask"),
        "inverted_switch": ("masked",),
        "weight": ("weight", "loss_weight", "loss_scale"),
    },
    "segment": {"text": ("text",), "is_trained": ("label",)},
    "offsets": {"first": ("begin_offset",), "last": ("end_offset",)},
    "part_type": {
        "text": ("text", "input_text", "output_text"),
        "reasoning": ("reasoning", "thinking"),
        "call": ("tool_call", "tool_use", "function_call"),
        "result": ("tool_result", "function_call_output"),
    },
    "part": {"type": ("type",), "text": ("text", "value", "content", "thinking", "reasoning")},
    "call": {
        "type": ("type",),
        "index": ("index",),
        "id": ("call_id", "id"),
        "wrapped": ("function", "value"),
        "name": ("name",),
        "arguments": ("arguments", "parameters", "args", "input"),
    },
    "result": {
        "type": ("type",),
        "content": ("content", "output", "value"),
        "name": ("name",),
        "tool_call_id": ("tool_call_id", "tool_use_id", "call_id"),
    },
    "tool": {"parameters": ("parameters", "input_schema", "inputSchema")},
}

PAIRS = (
    ("prompt", "completion"),
    ("instruction", "output"),
    ("instruction", "response"),
    ("question", "answer"),
    ("question", "response"),
    ("prompt", "response"),
    ("query", "response"),
    ("input", "output"),
)
"""The columns of a prompt and of its completion."""

ANSWER_PAIRS = (("chosen", "rejected"), ("chosen_response", "rejected_response"))
"""The columns of a preferred answer and of the other one."""

COLUMNS = SPELLINGS["column"]
REASONING_KEYS = SPELLINGS["template_key"]["reasoning"]

_MEANINGS = {
    place: {word: meaning for meaning, words in meanings.items() for word in words}
    for place, meanings in SPELLINGS.items()
}


def meaning_of(place: str, word: Any) -> str | None:
    return _MEANINGS[place].get(word) if isinstance(word, str) else None


def translate(place: str, raw: Mapping[str, Any]) -> tuple[dict[str, Any], dict[str, Any]]:
    """An object's values by their meanings, and its other keys. Nulls are dropped, and a filled spelling wins."""
    rest = {key: value for key, value in raw.items() if value is not None}
    known = {}
    for meaning, words in SPELLINGS[place].items():
        if present := [word for word in words if word in rest]:
            known[meaning] = rest.pop(next((word for word in present if not is_empty(rest[word])), present[0]))
    return known, rest


def is_empty(value: Any) -> bool:
    """Unlike `not value`, this holds neither for 0 nor for false, which are meaningful."""
    return value is None or (isinstance(value, str | list | dict) and not value)

"""Current models' own templates, of which TRL ships copies, train the completions and nothing else."""

import importlib.util
import re
from pathlib import Path

import pytest
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast

from tests.support.chats import assistant, chat, trained, user

TEMPLATES = Path(importlib.util.find_spec("trl").origin).with_name("chat_templates")
NAMES = ["gemma4", "gemma4_v10", "gptoss", "qwen3_6", "nemotron_3_super", "mistral_medium_3_5"]
MARKER = re.compile(r"<[|｜][^<>\s'\"]+>|<[a-z_]+\|>|</?(?:think|tool_call|(?:start|end)_of_turn)>|\[/?[A-Z_]{4,}\]")  # noqa: RUF001
TOOL = {
    "name": "stock",
    "description": "Count a part",
    "parameters": {"type": "object", "properties": {"part": {"type": "string", "description": "Its name"}}},
}


def tokenizer_for(name):
    """One token for each byte, and one for each marker that the template writes."""
    source = (TEMPLATES / f"{name}.jinja").read_text("utf-8")
    backend = Tokenizer(models.BPE({byte: i for i, byte in enumerate(sorted(pre_tokenizers.ByteLevel.alphabet()))}, []))
    backend.pre_tokenizer, backend.decoder = pre_tokenizers.ByteLevel(False), decoders.ByteLevel()
    backend.add_special_tokens(["<s>", "</s>", *sorted(set(MARKER.findall(source)))])
    return PreTrainedTokenizerFast(tokenizer_object=backend, bos_token="<s>", eos_token="</s>", chat_template=source)


def round_with_a_call(number, **keys):
    identity = f"call{number:05}"
    call = {"id": identity, "type": "function", "function": {"name": "stock", "arguments": {"part": "YES-ARGUMENT."}}}
    return [
        user("NO-QUESTION."),
        assistant("", tool_calls=[call]) | keys,
        {"role": "tool", "tool_call_id": identity, "name": "stock", "content": "NO-RESULT."},
        assistant("YES-ANSWER."),
    ]


def in_parts(*texts):
    return [{"type": "text", "text": text, "train": text.startswith("YES")} for text in texts]


CHATS = {
    "calls": [*round_with_a_call(1), *round_with_a_call(2, content="YES-REMARK.")],
    "a masked call": round_with_a_call(
        1, content="NO-REMARK.", weight=0, tool_calls=[{"id": "call00001", "name": "stock"}]
    ),
    "masked words beside a call": round_with_a_call(1, content=in_parts("NO-REMARK. ", "YES-REMARK.")),
    "masked parts": [user("NO-QUESTION."), assistant(in_parts("NO-FIRST. ", "YES-SECOND. ", "NO-THIRD."))] * 2,
    "masked reasoning": round_with_a_call(1, reasoning=in_parts("NO-THOUGHT. ", "YES-THOUGHT."))[:2],
    "many rounds": [message for number in range(6) for message in round_with_a_call(number)],
}


@pytest.mark.parametrize("name", NAMES)
def test_only_what_the_assistant_says_and_no_mark_excludes_is_trained(load, name):
    tokenizer = tokenizer_for(name)
    examples = load([chat(*messages, tools=[TOOL]) for messages in CHATS.values()], tokenizer, max_length=10**5).train
    for kind, example in zip(CHATS, examples, strict=True):
        whole, learned = tokenizer.decode(example["input_ids"]), " ".join(trained(example, tokenizer))
        assert re.findall(r"(?:YES|NO)-[A-Z]+", learned) == re.findall(r"YES-[A-Z]+", whole) != [], kind
        assert ("YES-THOUGHT" in learned) == (kind == "masked reasoning")

"""Long chats take linear work, and no row, however long, reaches the tokenizer whole."""

import random

import pytest

from engines.errors import UsageError
from finetune.inputs.clm import entries
from finetune.inputs.tokenising import texts
from tests.support.chats import assistant, chat, tiny_tokenizer, trained, user

CALL = {"name": "f", "arguments": {}}
CALL_TEXT = '{"name": "f", "arguments": {}}'


@pytest.fixture
def small_limit(monkeypatch):
    for module in (texts, entries):
        monkeypatch.setattr(module, "MAX_TOKENISED_CHARACTERS", 8_000)
    monkeypatch.setattr(entries, "_PIECE_CHARACTERS", 2_500)


def counting(tokenizer, method, size):
    """The size of the first argument of each later call of a method."""
    sizes, own = [], type(tokenizer)

    def counted(self, first, *args, **kwargs):
        sizes.append(size(first))
        return getattr(own, method)(self, first, *args, **kwargs)

    tokenizer.__class__ = type(own.__name__, (own,), {method: counted})
    return sizes


def test_a_long_chat_is_rendered_a_fixed_number_of_times(load):
    tokenizer = tiny_tokenizer("llama3")
    rendered = counting(tokenizer, "apply_chat_template", len)
    messages = [user("Q\n"), assistant("", tool_calls=[CALL]), {"role": "tool", "content": "R"}, assistant("A")] * 250
    [example] = load([chat(*messages)], tokenizer, max_length=10**6).train
    assert trained(example, tokenizer) == [CALL_TEXT + "<|eom_id|>", "A<|eot_id|>"] * 250
    assert sum(rendered) < 5 * len(messages)


def test_a_template_that_counts_the_turns_is_given_them_all(load):
    tokenizer = tiny_tokenizer(
        "{% for m in messages %}{{ m.role }} {{ loop.index }}:{{ m.content }}</s>{% endfor %}"
        "{% if add_generation_prompt %}assistant {{ messages | length + 1 }}:{% endif %}"
    )
    [example] = load([chat(*[user("Q"), assistant("A")] * 12)], tokenizer).train
    assert trained(example, tokenizer) == ["A</s>"] * 12


def test_a_tokenizer_without_offsets_reads_a_long_chat_a_fixed_number_of_times(load):
    from transformers import ByT5Tokenizer

    tokenizer = ByT5Tokenizer(extra_ids=0)
    read = counting(tokenizer, "__call__", lambda texts: sum(map(len, texts)))
    [example] = load([chat(*[user("é?"), assistant("é!")] * 50)], tokenizer).train
    assert trained(example, tokenizer) == ["é!</s>"] * 50
    assert sum(read) < 5 * len(example["input_ids"])


@pytest.mark.parametrize("kind", ["bytes", "pieces"])
def test_a_long_row_of_text_is_read_in_pieces_with_the_tokens_of_the_whole(load, said, small_limit, kind):
    tokenizer = tiny_tokenizer(kind=kind)
    text = "".join(random.Random(0).choices(["the cat", " sat", "\n", "\n\n", "mat\n", " "], k=10_000))
    whole = tokenizer(text + "</s>")["input_ids"]
    read = counting(tokenizer, "__call__", lambda texts: max(map(len, texts)))
    train = load([{"text": text}], tokenizer, max_length=1000).train
    assert [token for block in train for token in block["input_ids"].tolist()] == whole
    assert max(read) < 8_000 and train.table.notes["rows"] == 1


@pytest.mark.parametrize("template", ["chatml", "none"])
def test_of_a_long_pair_only_the_beginning_is_tokenised(load, said, small_limit, template):
    tokenizer, long = tiny_tokenizer(), "the cat sat " * 2_000
    flags = {"max_length": 100, "chat_template": template}
    [short] = load([{"prompt": "Q", "completion": long[:2_000]}], tokenizer, **flags).train
    read = counting(tokenizer, "__call__", lambda texts: max(map(len, texts)))
    [example] = load(
        [{"prompt": "Q", "completion": long}, {"prompt": long, "completion": "A"}], tokenizer, **flags
    ).train
    assert example["labels"].tolist() == short["labels"].tolist()
    assert max(read) == 8_000
    assert "the prompt alone fills the 100 tokens" in said.text


def test_a_chat_past_the_limit_is_refused_before_it_is_rendered(load):
    tokenizer = tiny_tokenizer("chatml")
    rendered = counting(tokenizer, "apply_chat_template", len)
    with pytest.raises(UsageError, match="line 1: a chat or a pair may have 10,000,000 characters"):
        load([chat(user("Q"), assistant("a" * texts.MAX_CHAT_CHARACTERS))], tokenizer)
    assert not rendered

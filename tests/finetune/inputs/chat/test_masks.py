"""What a row says not to train is not trained, and what is not understood is said."""

import logging

import pytest

from engines.errors import UsageError
from tests.support.chats import assistant, chat, system, tiny_tokenizer, trained, user

ASKED, ANSWERED = user("Q"), assistant("A")
CALL = {"name": "f", "arguments": {}}


def part(text, **keys):
    return {"type": "text", "text": text, **keys}


def ranges(*triples):
    return [dict(zip(("begin_offset", "end_offset", "train"), triple, strict=True)) for triple in triples]


def warnings(said):
    return [record.getMessage() for record in said.records if record.levelno >= logging.WARNING]


@pytest.mark.parametrize(
    "mask",
    [
        *({key: 0.0} for key in ("weight", "loss_weight", "loss_scale", "loss_mask", "step_loss_mask")),
        *({key: False} for key in ("train", "training", "loss")),
        {"train": "False"},
        {"masked": True},
        {"loss": False, "loss_scale": 1},
        {"train_detail": []},
        {"train_detail": ranges((0, 1, False))},
        {"content": [part("no", train=False)]},
    ],
    ids=str,
)
def test_every_spelling_of_a_masked_message_keeps_it_as_context(load, said, mask):
    tokenizer = tiny_tokenizer("chatml")
    messages = [ASKED, assistant("no"), ASKED, ANSWERED]
    [example] = load([chat(ASKED | {"loss_weight": 0.0}, messages[1] | mask, ASKED, ANSWERED)], tokenizer).train
    assert example["input_ids"].tolist() == tokenizer.apply_chat_template(messages)["input_ids"]
    assert trained(example, tokenizer) == ["A<|im_end|>"]
    assert not warnings(said)


@pytest.mark.parametrize("kind", ["bytes", "pieces"])
@pytest.mark.parametrize(
    ("answer", "spans"),
    [
        (assistant([part("the dog", train=False), part(" the cat sat")]), [" the cat sat<|eot_id|>"]),
        (assistant([part("the dog ", weight=0), part("the cat sat")]), [" the cat sat<|eot_id|>"]),
        (assistant([part("the dog the "), part("cat", train=False), part(" sat")]), ["the dog the", " sat<|eot_id|>"]),
        (assistant([part("the dog the c", train=False), part("at sat")]), [" sat<|eot_id|>"]),
        (
            assistant("the dog the cat sat", train_detail=ranges((0, 6, False), (7, 18, True))),
            [" the cat sat<|eot_id|>"],
        ),
        (assistant("the dog the cat sat", training_detail=ranges((7, 14, True))), [" the cat", "<|eot_id|>"]),
    ],
)
def test_a_masked_part_of_an_answer_is_context_and_changes_no_token(load, answer, spans, kind):
    tokenizer = tiny_tokenizer("llama3", kind=kind)
    [example] = load([chat(user("the dog"), answer)], tokenizer).train
    whole = tokenizer.apply_chat_template([user("the dog"), assistant("the dog the cat sat")])
    assert example["input_ids"].tolist() == whole["input_ids"]
    assert trained(example, tokenizer) == spans


def test_masks_follow_a_template_that_lays_out_or_drops_the_thoughts(load):
    tokenizer = tiny_tokenizer("qwen3")
    inline = assistant([part("<think>"), part("No.", train=False), part("So.</think>Yes")])
    apart = assistant("Yes", reasoning_content=[part("No.", train=False), part("So.")])
    for answer in (inline, apart):
        [example] = load([chat(ASKED, answer, ASKED, answer)], tokenizer).train
        first, opening, rest = trained(example, tokenizer)
        assert (first, opening, rest) == ("Yes<|im_end|>", "<think>\n", "So.\n</think>\n\nYes<|im_end|>")


@pytest.mark.parametrize(
    ("offsets", "spans"),
    [
        ({"train_detail": ranges((0, 2, True))}, ["<think>\n", "\n</think>\n\nYes<|im_end|>"]),
        ({"reasoning_training_detail": ranges((3, 5, True))}, ["<think>\n", "So.\n</think>\n\n", "<|im_end|>"]),
    ],
)
def test_what_no_offsets_cover_is_context_in_the_reasoning_as_in_the_content(load, offsets, spans):
    tokenizer = tiny_tokenizer("qwen3")
    [example] = load([chat(ASKED, assistant("Yes", reasoning_content="No.So.", **offsets))], tokenizer).train
    assert trained(example, tokenizer) == spans


@pytest.mark.parametrize("kind", ["bytes", "pieces"])
def test_segments_are_joined_as_they_stand_and_trained_by_their_labels(load, kind):
    tokenizer = tiny_tokenizer(kind=kind)
    texts = {"<s>the dog ": False, "the cat": True, " ran to": False, " the user</s>": True}
    examples = load([{"segments": [{"label": label, "text": text} for text, label in texts.items()]}], tokenizer)
    [example] = examples.train
    assert example["input_ids"].tolist() == tokenizer.encode("".join(texts), add_special_tokens=False)
    assert trained(example, tokenizer) == [" the cat", " the user</s>"]
    assert list(examples.stop_token_ids) == [tokenizer.eos_token_id]


def test_a_mask_that_cannot_be_found_again_is_refused(load):
    tokenizer = tiny_tokenizer("chatml")
    tokenizer.chat_template = tokenizer.chat_template.replace(".content", '.content.replace("&", "and")')
    with pytest.raises(UsageError, match="rewrites the part of message 2 that is masked"):
        load([chat(ASKED, assistant([part("a"), part("b", train=False), part("c & d")]))], tokenizer)
    [example] = load([chat(ASKED, assistant([part("a & b.", train=False), part("C")]))], tokenizer).train
    assert trained(example, tokenizer) == ["C<|im_end|>"]


def test_the_words_before_a_call_can_be_masked_alone(load):
    tokenizer = tiny_tokenizer()
    rows = [chat(ASKED, assistant("Hm.", loss=False), {"role": "tool_call", "content": CALL})]
    [example] = load(rows, tokenizer).train
    assert trained(example, tokenizer) == ['\n<tool_call>{"name": "f", "arguments": {}}</tool_call></s>']


@pytest.mark.parametrize(
    ("row", "cause"),
    [
        (chat(ASKED, assistant("A", loss_scale=2.0)), 'has "loss_scale" 2.0, which must be 0 or 1'),
        (chat(ASKED, assistant([part("A", weight=0.5)])), 'has "weight" 0.5'),
        (chat(ASKED, assistant("A", train_detail=ranges((5, 9, True)))), "does not lie in its 1 characters"),
        (chat(ASKED, assistant("A", train_detail=[{"start": 0}])), 'has a range without "begin_offset"'),
        (chat(ASKED, assistant("A", tool_calls=[CALL | {"train": False}])), "masks a tool call but not the rest"),
        (chat(ASKED, assistant("", tool_calls=[{"name": "f", "params": {"x": 1}}])), '"params" but no "arguments"'),
        ({"input_ids": [20, 21], "loss_mask": [0, 0.5]}, '"loss_mask" holds 0.5'),
        ({"input_ids": [20, 21], "seq_start_id": [0, 2]}, '"seq_start_id" must rise from 0'),
        ({"input_ids": [20, 21], "seq_lengths": [1, 2]}, '"seq_lengths" must be positive and add up to the 2'),
        ({"segments": [{"text": "A"}]}, 'segment 1 must have "text", and a "label"'),
        ({"input_ids": [20, 21], "answer_start_idx": 3}, '"answer_start_idx" must be a position'),
    ],
)
def test_what_would_be_trained_wrongly_is_refused(load, row, cause):
    with pytest.raises(UsageError) as error:
        load([row], tiny_tokenizer())
    assert cause in str(error.value)


@pytest.mark.parametrize(
    ("columns", "labels"),
    [
        ({"loss_mask": [0.0, 0.0, 1.0, 1.0]}, [[-100, -100, 22, 23]]),
        ({"loss_scale": [0, 1, 0, 1], "labels": [20, 21, 22, -100]}, [[-100, 21, -100, -100]]),
        ({"assistant_masks": [False, False, False, True]}, [[-100, -100, -100, 23]]),
        ({"completion_mask": [0, 1, 0, 1], "seq_lengths": [2, 2]}, [[-100, 21], [-100, 23]]),
        ({"answer_start_idx": 2}, [[-100, -100, 22, 23]]),
        ({"loss_mask": [True, False, True, False], "seq_start_id": [0, 2]}, [[-100, 21], [-100, 23]]),
    ],
)
def test_a_mask_beside_token_ids_is_kept(load, columns, labels):
    train = load([{"input_ids": [20, 21, 22, 23], **columns}], tiny_tokenizer()).train
    assert [example["labels"].tolist() for example in train] == labels


@pytest.mark.parametrize(
    "rows",
    [
        [chat(ASKED, ANSWERED, label=True), chat(ASKED, assistant("no"), label=False)],
        [{"instruction": "Q", "output": "A", "kto_tag": True}, {"instruction": "Q", "output": "no", "kto_tag": False}],
        "prompt,completion,label\nQ,A,True\nQ,no,False\n",
    ],
)
def test_an_answer_that_kto_labels_false_is_left_out_and_counted(load, write, said, rows):
    tokenizer = tiny_tokenizer("chatml")
    [example] = load(write(rows, "rows.csv") if isinstance(rows, str) else rows, tokenizer).train
    assert trained(example, tokenizer) == ["A<|im_end|>"]
    [warning] = warnings(said)
    assert "In 1 of 2 rows (50%), the completion is labelled false" in warning


def test_a_speaker_that_the_row_masks_is_not_trained(load, said):
    assert len(load([chat(ASKED, ANSWERED, mask=name) for name in ("User", "Assistant")], tiny_tokenizer()).train) == 1
    [warning] = warnings(said)
    assert "no token to train on" in warning and "line 2" in warning


@pytest.mark.parametrize(
    ("row", "words"),
    [
        (
            chat(ASKED, assistant("A", is_target=False, lang="en")),
            'unknown key, which has no effect: "is_target", "lang"',
        ),
        (chat(ASKED, assistant("A", messages=0)), 'unknown key, which has no effect: "messages"'),
        (chat(ASKED, assistant("A", loss=0.37)), 'unknown key, which has no effect: "loss"'),
        (chat(ASKED, assistant([part("A", learn=0)])), 'unknown key, which has no effect: "learn"'),
        (chat(ASKED, assistant("", tool_calls=[CALL | {"note": "x"}])), 'unknown key, which has no effect: "note"'),
        (chat(ASKED | {"train": True}, ANSWERED), "not the assistant's is marked to be trained"),
        (chat(ASKED, ANSWERED, sample_weight=0), 'a mask, a weight or a label has no effect: "sample_weight"'),
        (chat(ASKED, ANSWERED, mask=[1, 0]), 'has no effect: "mask"'),
        (chat(ASKED, ANSWERED, label=0), 'has no effect: "label"'),
        (chat(ASKED, ANSWERED, train=False), 'has no effect: "train"'),
        (
            chat(ASKED, ANSWERED, chat_template_kwargs={"tokenize": True}),
            'a variable that the chat template does not have: "tokenize"',
        ),
    ],
)
def test_what_is_not_understood_is_trained_with_a_warning_even_late_in_a_file(load, said, row, words):
    assert len(load([chat(ASKED, ANSWERED)] * 30 + [row], tiny_tokenizer()).train) == 31
    [warning] = warnings(said)
    assert words in warning and "line 31" in warning


def test_keys_that_the_template_reads_or_that_hold_nothing_get_no_warning(load, said):
    tokenizer = tiny_tokenizer("chatml")
    tokenizer.chat_template = tokenizer.chat_template.replace(
        "message.content", "message.get('mood', '') + message.content"
    )
    row = chat(system("S"), user("Q") | {"name": "Ann"}, assistant("A", mood="!", refusal=None, annotations=[]), id=1)
    assert trained(load([row], tokenizer).train[0], tokenizer) == ["!A<|im_end|>"]
    assert not warnings(said)


def test_train_on_prompt_says_that_it_overrides_masks(load, said):
    load([chat(ASKED, assistant("no", weight=0), ASKED, ANSWERED)], tiny_tokenizer(), train_on_prompt=True)
    assert "--train_on_prompt trains every token" in warnings(said)[0]


@pytest.mark.parametrize(
    ("row", "flags", "names"),
    [
        (
            {"data": chat(ASKED, ANSWERED, label=False, system="S", id=7)},
            {"messages_column": "data.messages"},
            '"data.label", "data.system"',
        ),
        (
            chat(ASKED, assistant("A", weight=0)),
            {"prompt_column": "messages.0.content", "completion_column": "messages.1.content"},
            '"messages.1.weight"',
        ),
        ({"a": {"train": False, "b": {"text": "T"}}}, {"text_column": "a.b.text"}, '"a.train"'),
    ],
)
def test_a_mask_or_a_system_prompt_beside_a_dotted_path_is_named(load, said, row, flags, names):
    load([row], tiny_tokenizer("chatml"), **flags)
    [warning] = warnings(said)
    assert f"beside a dotted path has no effect: {names}." in warning


@pytest.mark.parametrize(("outer", "inner"), [(0, 1), (1, 0)])
def test_a_tool_call_is_masked_if_either_of_its_levels_says_so(load, outer, inner):
    tokenizer = tiny_tokenizer("qwen3")
    calling = assistant("", tool_calls=[{"weight": outer, "function": CALL | {"weight": inner}}])
    [example] = load([chat(ASKED, calling, ASKED, ANSWERED)], tokenizer).train
    [span] = trained(example, tokenizer)
    assert "tool_call" not in span

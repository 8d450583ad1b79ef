import pytest
from transformers import BertTokenizer

from finetune.inputs.chat.records import BadRow
from finetune.inputs.pairs.scoring import ScoredTextEncoder
from finetune.inputs.rows import Place, Row
from tests.support.chats import assistant, system, tiny_tokenizer, user

Q = user("Hello there")
CALL = assistant("", tool_calls=[{"type": "function", "function": {"name": "f", "arguments": {}}}])


def encoder_tokenizer():
    words = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "#", ":", "user", "assistant", "q", "yes", "no"]
    return BertTokenizer(vocab={word: index for index, word in enumerate(words)})


@pytest.mark.parametrize("kind", ["bytes", "pieces"])
@pytest.mark.parametrize(
    ("row", "expected"),
    [
        ({"prompt": "the cat", "chosen": " sat", "rejected": ""}, ("the cat", " sat", "")),
        # Here a token spans the end of the prompt and the start of one answer, so it belongs to both answers.
        ({"prompt": "the cat ", "chosen": "sat", "rejected": "\n"}, ("the cat", " sat", " \n")),
        ({"chosen": "the cat sat", "rejected": "the cat ran"}, ("the cat", " sat", " ran")),
        ({"prompt": "<s>the cat", "chosen": " sat</s>\n", "rejected": " ran</s>"}, ("the cat", " sat", " ran")),
    ],
)
def test_texts_are_tokenised_as_one_and_end_with_one_eos(load, kind, row, expected):
    tokenizer = tiny_tokenizer(kind=kind)
    [example] = load([row], tokenizer=tokenizer).train
    prompt = ("<s>" if "<s>" in row.get("prompt", "") else "") + expected[0]
    whole = [tokenizer(prompt + answer + "</s>", add_special_tokens="<s>" not in prompt) for answer in expected[1:]]
    assert tokenizer.decode(example["prompt_ids"]).endswith("the cat")
    for key, encoded in zip(("chosen_ids", "rejected_ids"), whole, strict=True):
        assert [*example["prompt_ids"], *example[key]] == encoded["input_ids"]


@pytest.mark.parametrize("template", ["chatml", "gemma", "llama3", "mistral", "qwen3"])
@pytest.mark.parametrize("rejected", ["no", ""])
def test_a_chats_answer_runs_from_the_generation_prompt_through_its_end_token(load, template, rejected):
    tokenizer = tiny_tokenizer(template)
    row = {"prompt": [Q, assistant("Paris"), Q], "chosen": [assistant("Yes")], "rejected": [assistant(rejected)]}
    examples = load([row], tokenizer=tokenizer)
    [pair], [scored] = examples.train, load([row], "texts", tokenizer=tokenizer).train

    def ids(messages, **flags):
        return tokenizer.apply_chat_template(messages, **flags)["input_ids"]

    prompt = ids(row["prompt"], add_generation_prompt=True)
    assert pair["prompt_ids"].tolist() == prompt[: len(pair["prompt_ids"])]
    assert len(pair["prompt_ids"]) >= len(prompt) - 1
    for side in ("chosen", "rejected"):
        whole, ours = ids(row["prompt"] + row[side]), [*pair["prompt_ids"], *pair[f"{side}_ids"]]
        assert ours == whole[: len(ours)]
        assert ours[-1] in examples.stop_token_ids
        assert not tokenizer.decode(whole[len(ours) :]).strip()
        assert scored[f"{side}_ids"].tolist() == whole


def test_an_answer_may_be_a_tool_call(texts):
    row = {"prompt": [system("S"), Q], "chosen": [CALL], "rejected": "no", "tools": [{"name": "f"}]}
    [(prompt, chosen, _)] = texts([row], tokenizer=tiny_tokenizer(), chat_template="chatml")
    assert "<tools>" in prompt
    assert chosen == '<tool_call>{"name": "f", "arguments": {}}</tool_call><|im_end|>'


def test_an_encoders_tokenizer_frames_texts_and_chats(texts):
    rows = [{"prompt": prompt, "chosen": "yes", "rejected": "no"} for prompt in ("q ", [user("q")])]
    assert [chosen for chosen, _ in texts(rows, "texts", tokenizer=encoder_tokenizer())] == [
        "[CLS] q yes [SEP]",
        "[CLS] # # # user : q # # # assistant : yes [SEP]",
    ]


@pytest.mark.parametrize("make_tokenizer", [tiny_tokenizer, lambda: tiny_tokenizer("qwen3"), encoder_tokenizer])
@pytest.mark.parametrize(
    ("prompt", "flags", "complete"),
    [
        ("q ", {"chat_template": "none"}, {"text": "q yes"}),
        ("q ", {}, {"question": "q ", "answer": "yes"}),
        ("q", {"chat_template": "plain"}, {"messages": [user("q"), assistant("yes")]}),
        ([user("q")], {}, {"prompt": "q", "completion": "yes"}),
    ],
)
def test_a_saved_reward_model_scores_what_it_was_trained_on(load, tmp_path, make_tokenizer, prompt, flags, complete):
    tokenizer = make_tokenizer()
    [example] = load(
        [{"prompt": prompt, "chosen": "yes", "rejected": "no"}], "texts", tokenizer=tokenizer, **flags
    ).train
    tokenizer.save_pretrained(tmp_path / "saved")
    encoder = ScoredTextEncoder(type(tokenizer).from_pretrained(tmp_path / "saved"), 100)
    for fields in ({"prompt": prompt, "completion": "yes"}, complete):
        assert encoder.encode(Row(fields, Place("rows", 1))) == example["chosen_ids"].tolist()


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"text": "q " * 10}, "longer than the limit of 8 tokens"),
        ({"messages": [user("q"), assistant("yes")]}, "has no chat template"),
        ({"prompt": "q"}, "nothing to score"),
    ],
)
def test_what_cannot_be_scored_is_refused(fields, cause):
    with pytest.raises(BadRow, match=cause):
        ScoredTextEncoder(encoder_tokenizer(), 8).encode(Row(fields, Place("rows", 1)))

"""Other tools' ways of writing calls, results, pairs and a template's variables give the chat that they mean."""

import json

import pytest

from engines.errors import UsageError
from finetune.inputs.chat.spellings import SPELLINGS
from finetune.inputs.clm.prompts import Prompter, read_prompts
from finetune.inputs.options import ReadingOptions
from finetune.inputs.readers import FileSplit
from finetune.jobs.clm.flags import ClmJob
from tests.support.chats import assistant, chat, system, tiny_tokenizer, trained, user

ASKED, ANSWERED = user("Q"), assistant("A")
ARGUMENTS = {"x": 1}
CALL = {"name": "f", "arguments": ARGUMENTS}
SPELLED = json.dumps(CALL)
RESULT = {"role": "tool", "content": "R"}
SCHEMA = {"type": "object", "properties": {"x": {"type": "number"}}}
THOUGHT = "<think>\nHm.\n</think>"
SWITCHED = '{{ "<think>\\n\\n</think>\\n\\n" if add_generation_prompt and enable_thinking is false else "" }}'


def says(role, content):
    return {"role": role, "content": content}


def calling(words="", count=1, **keys):
    return assistant(words, tool_calls=[{"type": "function", "function": CALL}] * count, **keys)


def test_no_spelling_has_two_meanings():
    for meanings in SPELLINGS.values():
        words = [word for spellings in meanings.values() for word in spellings]
        assert len(words) == len(set(words))


@pytest.mark.parametrize(
    ("written", "meant"),
    [
        *(([assistant("", tool_calls=[{"name": "f", key: ARGUMENTS}])], [calling()]) for key in ("parameters", "args")),
        ([assistant(None, tool_calls=[SPELLED], function_call=None)], [calling()]),
        ([assistant("", tool_calls=[], function_call=CALL)], [calling()]),
        (
            [says("tool_call", SPELLED), says("tool_call", SPELLED), says("tool_response", "R")],
            [calling(count=2), RESULT],
        ),
        ([assistant(THOUGHT), says("tool_call", SPELLED)], [calling(THOUGHT)]),
        ([{"from": "function_call", "value": f"{THOUGHT}\n\n{SPELLED}"}], [calling(THOUGHT)]),
        ([says("function_call", THOUGHT + f"\n<tool_call>{SPELLED}</tool_call>" * 2)], [calling(THOUGHT, count=2)]),
        (
            [assistant([{"type": "reasoning", "value": "Hm."}, {"type": "tool_call", "value": SPELLED}])],
            [calling(reasoning_content="Hm.")],
        ),
        (
            [
                assistant(
                    [{"type": "text", "value": "So."}, {"type": "tool_use", "id": "1", "name": "f", "input": ARGUMENTS}]
                ),
                user([{"type": "tool_result", "tool_use_id": "1", "content": [{"type": "text", "text": "R"}]}]),
            ],
            [calling("So."), RESULT],
        ),
        (
            [user([{"type": "tool_result", "content": "R"}, {"type": "text", "text": "Q"}]), ANSWERED],
            [RESULT, ASKED, ANSWERED],
        ),
        (
            [{"type": "function_call", "call_id": "1", **CALL}, {"type": "function_call_output", "output": "R"}],
            [calling(), RESULT],
        ),
        ([ANSWERED, {"human": "Q", "assistant": "A"}], [ANSWERED, ASKED, ANSWERED]),
    ],
)
def test_calls_and_results_in_other_spellings_give_the_same_example(load, said, written, meant):
    tokenizer = tiny_tokenizer("qwen3")
    example, reference = load([chat(ASKED, *written), chat(ASKED, *meant)], tokenizer).train
    assert example["input_ids"].tolist() == tokenizer.apply_chat_template([ASKED, *meant])["input_ids"]
    assert example["labels"].tolist() == reference["labels"].tolist()
    assert "R" not in "".join(trained(example, tokenizer))
    assert "unknown key" not in said.text


@pytest.mark.parametrize(
    "tool",
    [
        {"type": "function", "function": {"name": "f", "parameters": json.dumps(SCHEMA)}},
        {"type": "function", "function": json.dumps({"name": "f", "parameters": SCHEMA})},
        {"name": "f", "parameters": SCHEMA | {"properties": json.dumps(SCHEMA["properties"])}},
        json.dumps({"name": "f", "input_schema": SCHEMA}),
    ],
)
def test_a_tools_schema_reaches_the_template_as_an_object(load, tool):
    tokenizer, meant = tiny_tokenizer("qwen3"), {"type": "function", "function": {"name": "f", "parameters": SCHEMA}}
    [example] = load([chat(ASKED, ANSWERED, tools=[tool])], tokenizer).train
    assert example["input_ids"].tolist() == tokenizer.apply_chat_template([ASKED, ANSWERED], [meant])["input_ids"]


@pytest.mark.parametrize("is_native", [False, True])
@pytest.mark.parametrize(
    ("words", "after", "spans"),
    [
        ("", [ANSWERED], ["A<end_of_turn>"]),
        ("So.", [ANSWERED], ["So.A<end_of_turn>"]),
        ("So.", [], ["So.<end_of_turn>"]),
    ],
)
def test_a_result_inside_the_callers_turn_is_not_trained(load, words, after, spans, is_native):
    tokenizer = tiny_tokenizer("inline")
    turns = [assistant(words, tool_calls=[CALL | {"id": "1"}]), RESULT | {"tool_call_id": "1"}]
    if is_native:
        turns = [turns[0] | {"tool_responses": [{"name": "f", "response": "R"}]}]
    [example] = load([chat(ASKED, *turns, *after)], tokenizer).train
    assert "[INST]R[/INST]" in tokenizer.decode(example["input_ids"])
    assert trained(example, tokenizer) == ["<tool_call>f</tool_call>[INST]", *spans]


@pytest.mark.parametrize(
    "row",
    [
        {"asked": [{"from": "human", "value": "Q"}], "chosen": {"from": "gpt", "value": "A"}},
        {"asked": "Q", "chosen": [ASKED, ANSWERED]},
        {"asked": json.dumps([{"from": "human", "value": "Q"}]), "chosen": json.dumps({"from": "gpt", "value": "A"})},
    ],
)
def test_the_chosen_answer_of_a_preference_row_can_be_trained(load, row):
    tokenizer = tiny_tokenizer("chatml")
    [example] = load([row], tokenizer, prompt_column="asked", completion_column="chosen").train
    assert example["input_ids"].tolist() == tokenizer.apply_chat_template([ASKED, ANSWERED])["input_ids"]
    assert trained(example, tokenizer) == ["A<|im_end|>"]


@pytest.mark.parametrize(
    ("rows", "advice"),
    [
        ([chat(ASKED, ANSWERED, ASKED, chosen=ANSWERED)], "--prompt_column messages --completion_column chosen"),
        ([{"question": "Q", "answer": {"text": "A"}}] * 200, "--completion_column"),
        ([chat(system("S"), ASKED, ANSWERED), chat(ASKED, ANSWERED)] * 5, "--chat_template"),
        ([{"turn": {"ask": "Q", "replies": [{"text": "A"}]}}], '"turn.ask", "turn.replies.0.text"'),
    ],
)
def test_a_file_that_is_misread_as_a_whole_gets_advice_other_than_skipping(load, rows, advice):
    with pytest.raises(UsageError) as error:
        load(rows, tiny_tokenizer("gemma"))
    assert advice in str(error.value) and "--skip_bad_rows" not in str(error.value)


def test_nested_fields_are_reached_by_a_path_or_by_their_shape(load, said):
    tokenizer = tiny_tokenizer("chatml")
    row = {"instruction": "Q", "instances": [{"input": "", "output": "A"}, {"input": "C", "output": "B"}]}
    meant = [chat(ASKED, ANSWERED), chat(user("Q\n\nC"), assistant("B"))]
    assert load([row], tokenizer).train.fingerprint == load(meant, tokenizer).train.fingerprint
    named = load([row], tokenizer, prompt_column="instruction", completion_column="instances.0.output")
    assert named.train.fingerprint == load(meant[:1], tokenizer).train.fingerprint
    assert "not used" not in said.text


@pytest.mark.parametrize("row", [{"text": "the cat</s>\n"}, {"prompt": "the", "completion": " cat</s> \n"}])
def test_formatted_text_gets_no_second_eos(load, row):
    tokenizer = tiny_tokenizer()
    assert tokenizer.decode(load([row], tokenizer).train[0]["input_ids"]) == "<s>the cat</s>"


def switched_tokenizer():
    tokenizer = tiny_tokenizer("qwen3")
    tokenizer.chat_template = "{{ tone }}" + tokenizer.chat_template + SWITCHED
    return tokenizer


def test_a_rows_template_variables_go_over_the_flags(load):
    tokenizer = switched_tokenizer()
    rows = [chat(ASKED, ANSWERED), chat(ASKED, ANSWERED, chat_template_kwargs='{"enable_thinking": true, "tone": "?"}')]
    first, second = load(rows, tokenizer, chat_template_kwargs='{"enable_thinking": false, "tone": "!"}').train
    for example, tone in ((first, "!"), (second, "?")):
        assert example["input_ids"].tolist() == tokenizer.apply_chat_template([ASKED, ANSWERED], tone=tone)["input_ids"]
    assert trained(first, tokenizer) == ["A<|im_end|>"]
    assert trained(second, tokenizer) == ["<think>\n\n</think>\n\nA<|im_end|>"]
    assert trained(load(rows, switched_tokenizer()).train[0], tokenizer) == trained(second, tokenizer)


def test_a_saved_model_is_prompted_with_the_variables_that_it_was_trained_with(load, write, tmp_path):
    tokenizer, file = switched_tokenizer(), write([chat(ASKED, ANSWERED, chat_template_kwargs={"tone": "!"})])
    [example] = load(file, tokenizer, chat_template_kwargs='{"enable_thinking": false}').train
    tokenizer.save_pretrained(tmp_path / "saved")
    saved = type(tokenizer).from_pretrained(tmp_path / "saved")

    split = FileSplit((file,), ReadingOptions())
    [prompt] = read_prompts(split, Prompter(saved, None, None, None), column=None, skip_bad_rows=False)
    assert prompt.ids == example["input_ids"][example["labels"] == -100].tolist()[:-1]
    assert "<think>" not in saved.decode(Prompter(saved, None, None, None, {}).of_text("Q"))


def test_variables_that_no_template_is_given_get_a_warning(load, said):
    row = {"prompt": "Q", "completion": "A", "chat_template_kwargs": {"tone": "!"}}
    load([row], tiny_tokenizer(), chat_template_kwargs='{"tools_in_user_message": true}')
    assert 'a variable that the chat template does not have: "tone"' in said.text
    assert "no row goes through the chat template" in said.text


def test_the_flags_variables_are_checked(load, said):
    rows = [chat(ASKED, ANSWERED)]
    for value, message in (
        ("enable_thinking=false", "must be a JSON object"),
        ('{"tokenize": 1}', "is an argument of"),
    ):
        with pytest.raises(UsageError, match=message):
            load(rows, switched_tokenizer(), chat_template_kwargs=value)
    load(rows, switched_tokenizer(), chat_template_kwargs='{"enable_thnking": false}')
    assert 'has no variable "enable_thnking"' in said.text


def test_the_flags_variables_may_be_a_mapping_in_a_config_file(write):
    config = write("chat_template_kwargs:\n  enable_thinking: False\n  effort: low\n  budget: 3\n", "run.yaml")
    job = ClmJob.parse(["--config", str(config)], "finetune clm")
    assert json.loads(job.data.chat_template_kwargs) == {"enable_thinking": False, "effort": "low", "budget": 3}

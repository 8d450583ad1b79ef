"""On chats, the loss covers each assistant turn and the token that ends it, and nothing else."""

import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from engines.errors import UsageError
from finetune.inputs.chat.records import Chat
from finetune.inputs.chat.template import choose_template
from finetune.inputs.chat.turns import ChatRenderer
from tests.support.chats import assistant, chat, system, tiny_tokenizer, trained, user

# For each template: what it writes before an earlier answer, before the last one, and after either.
MANNERS = {
    "chatml": ("", "", "<|im_end|>"),
    "llama3": ("", "", "<|eot_id|>"),
    "gemma": ("", "", "<end_of_turn>"),
    "mistral": (" ", " ", "</s>"),
    "qwen3": ("", "<think>\n\n</think>\n\n", "<|im_end|>"),
}
TOOLS = [{"type": "function", "function": {"name": "weather", "parameters": {}}}]
CALL = {"id": "1", "type": "function", "function": {"name": "weather", "arguments": '{"city": "Oslo"}'}}
CALL_TEXT = '{"name": "weather", "arguments": {"city": "Oslo"}}'
RESULT = {"role": "tool", "tool_call_id": "1", "content": "cold\n"}
WITH_TOOLS = chat(user("Oslo?"), assistant(None, tool_calls=[CALL]), RESULT, assistant("Cold."), tools=TOOLS)


def expected(template, *answers):
    earlier, last, closer = MANNERS[template]
    return [earlier + answer + closer for answer in answers[:-1]] + [last + answers[-1] + closer]


@pytest.mark.parametrize("kind", ["bytes", "pieces"])
@pytest.mark.parametrize("template", MANNERS)
def test_ids_are_the_tokenizers_own_and_only_the_answers_are_trained(load, template, kind):
    tokenizer = tiny_tokenizer(template, kind=kind)
    messages = [user("Hello there"), assistant("the cat sat"), user("and the dog? \n"), assistant("the dog ran")]
    examples = load([chat(*messages)], tokenizer)

    [example] = examples.train
    assert example["input_ids"].tolist() == tokenizer.apply_chat_template(messages)["input_ids"]
    assert example["input_ids"].tolist().count(tokenizer.bos_token_id) == ("bos_token" in tokenizer.chat_template)
    assert trained(example, tokenizer) == expected(template, "the cat sat", "the dog ran")
    assert tokenizer.convert_ids_to_tokens(list(examples.stop_token_ids)) == [MANNERS[template][2]]


@pytest.mark.parametrize("template", MANNERS)
def test_an_answer_that_repeats_the_users_words_is_found_where_the_assistant_says_it(load, template):
    tokenizer = tiny_tokenizer(template)
    messages = [user("Yes"), assistant("Yes"), user("Yes"), assistant("Yes")]
    [example] = load([chat(*messages)], tokenizer).train

    assert trained(example, tokenizer) == expected(template, "Yes", "Yes")
    prompt = tokenizer.apply_chat_template(messages[:1], add_generation_prompt=True, tokenize=False)
    assert tokenizer.decode(example["input_ids"][: (example["labels"] != -100).argmax()]) == prompt


@pytest.mark.parametrize("template", MANNERS)
def test_no_words_in_a_chat_can_move_the_spans(template):
    tokenizer = tiny_tokenizer(template)
    renderer = ChatRenderer(choose_template(None, tokenizer), tokenizer)
    headers = ["<|im_start|>assistant\n", "<start_of_turn>model\n", "assistant<|end_header_id|>\n\n", "[/INST]"]
    words = st.sampled_from([*headers, MANNERS[template][2], "Yes", "é猫", " ", "\n", "{{ 1 }}"])
    text = st.lists(words, max_size=5).map("".join)

    @settings(max_examples=40, derandomize=True, database=None, deadline=None)
    @given(st.lists(st.tuples(text, text.map(str.strip).filter(bool)), min_size=1, max_size=3))
    def check(rounds):
        messages = [message for question, answer in rounds for message in (user(question), assistant(answer))]
        rendered = renderer.render(Chat(messages, list(range(1, len(messages), 2))))
        spans = [rendered.text[start:end] for start, end in rendered.trained]
        assert spans == expected(template, *(answer for _, answer in rounds))

    check()


def test_labels_equal_the_mask_of_a_template_with_generation_markers(load):
    tokenizer = tiny_tokenizer(
        "{% for m in messages %}<|im_start|>{{ m.role }}\n{% if m.role == 'assistant' %}{% generation %}"
        "{{ m.content }}<|im_end|>{% endgeneration %}{% else %}{{ m.content }}<|im_end|>{% endif %} {% endfor %}"
        "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
    )
    messages = [system("Hello"), user("the cat"), assistant("\nsat é "), user("and"), assistant("ran"), user("no")]
    [example] = load([chat(*messages)], tokenizer).train
    mask = tokenizer.apply_chat_template(messages, return_assistant_tokens_mask=True)["assistant_masks"]
    assert (example["labels"] != -100).tolist() == mask


@pytest.mark.parametrize(
    "thinking",
    [
        lambda thought, answer: assistant(f"<think>\n{thought}\n</think>\n\n{answer}"),
        lambda thought, answer: assistant(answer, reasoning_content=thought),
    ],
)
def test_thoughts_are_trained_only_where_the_template_keeps_them(load, said, thinking):
    tokenizer = tiny_tokenizer("qwen3")
    [example] = load([chat(user("a"), thinking("hm", "Yes"), user("b"), thinking("ah", "No"))], tokenizer).train
    assert trained(example, tokenizer) == ["Yes<|im_end|>", "<think>\nah\n</think>\n\nNo<|im_end|>"]
    assert "drops" not in said.text


def test_what_the_generation_prompt_already_writes_is_not_trained(load):
    tokenizer = tiny_tokenizer("qwen3")
    tokenizer.chat_template += '{{ "<think>\\n" if add_generation_prompt else "" }}'
    rows = [chat(user("a"), assistant("<b>"), user("b"), assistant("No", reasoning_content="ah"))]
    assert trained(load(rows, tokenizer).train[0], tokenizer) == ["<b><|im_end|>", "ah\n</think>\n\nNo<|im_end|>"]


def test_a_system_prompt_that_moves_as_the_chat_grows_is_not_trained(load):
    tokenizer = tiny_tokenizer("mistral")
    [example] = load([chat(system("Be kind"), user("a "), assistant("b"), user("c"), assistant("d"))], tokenizer).train
    assert tokenizer.decode(example["input_ids"]) == "<s>[INST] a [/INST] b</s>[INST] Be kind\n\nc[/INST] d</s>"
    assert trained(example, tokenizer) == [" b</s>", " d</s>"]


def test_a_switch_that_the_template_takes_out_of_the_system_prompt_does_no_harm(load, said):
    tokenizer = tiny_tokenizer("chatml")
    tokenizer.chat_template = tokenizer.chat_template.replace(".content", '.content.replace("/no_think", "").strip()')
    [example] = load([chat(system("Be kind /no_think"), user("a"), assistant("b"))], tokenizer).train
    assert trained(example, tokenizer) == ["b<|im_end|>"]
    assert "drops" not in said.text


@pytest.mark.parametrize(
    ("ending", "spans", "stop"),
    [
        # An EOS after the whole chat, as Phi-3 has; another closer for the last turn; two tokens after every turn.
        ("<|im_end|>{{ eos_token if loop.last else '' }}", ["b<|im_end|>", "d<|im_end|>"], "<|im_end|>"),
        ("{{ eos_token if loop.last else '<|im_end|>' }}", ["b<|im_end|>", "d</s>"], "</s>"),
        ("<|im_end|>{{ eos_token }}", ["b<|im_end|></s>", "d<|im_end|></s>"], "</s>"),
    ],
)
def test_each_turn_ends_on_the_token_that_closes_it(load, ending, spans, stop):
    tokenizer = tiny_tokenizer(
        "{% for m in messages %}<|im_start|>{{ m.role }}:{{ m.content }}{% if m.role == 'assistant' %}"
        + ending
        + "{% endif %}{% endfor %}{% if add_generation_prompt %}<|im_start|>assistant:{% endif %}"
    )
    examples = load([chat(user("a"), assistant("b"), user("c"), assistant("d"))], tokenizer)
    assert trained(examples.train[0], tokenizer) == spans
    assert tokenizer.decode(examples.stop_token_ids) == stop


def test_the_assistant_may_speak_first_and_twice_in_a_row(load):
    tokenizer = tiny_tokenizer("chatml")
    [example] = load([chat(assistant("Hello"), assistant("there"), user("a"), assistant("b"))], tokenizer).train
    assert trained(example, tokenizer) == expected("chatml", "Hello", "there", "b")


@pytest.mark.parametrize(
    ("template", "spans", "stops"),
    [
        ("llama3", [f"{CALL_TEXT}<|eom_id|>", "Cold.<|eot_id|>"], "<|eot_id|><|eom_id|>"),
        ("qwen3", [f"<tool_call>{CALL_TEXT}</tool_call><|im_end|>", *expected("qwen3", "Cold.")], "<|im_end|>"),
        (None, [f"<tool_call>{CALL_TEXT}</tool_call></s>", "Cold.</s>"], "</s>"),
    ],
)
def test_tool_calls_are_trained_and_their_results_are_not(load, said, template, spans, stops):
    tokenizer = tiny_tokenizer(template)
    examples = load([WITH_TOOLS], tokenizer)
    assert trained(examples.train[0], tokenizer) == spans
    assert tokenizer.decode(examples.stop_token_ids) == stops
    assert "drops" not in said.text


def test_a_template_that_needs_arguments_as_a_string_gets_them_so(load):
    tokenizer = tiny_tokenizer("llama3")
    as_string = "(message.tool_calls[0].function.name + message.tool_calls[0].function.arguments)"
    tokenizer.chat_template = tokenizer.chat_template.replace("message.tool_calls[0].function | tojson", as_string)
    assert trained(load([WITH_TOOLS], tokenizer).train[0], tokenizer)[0] == 'weather{"city": "Oslo"}<|eom_id|>'


def test_a_dropped_tool_call_is_reported_and_not_trained_as_silence(load, said):
    tokenizer = tiny_tokenizer("chatml")
    assert trained(load([WITH_TOOLS], tokenizer).train[0], tokenizer) == ["Cold.<|im_end|>"]
    assert "drops tool calls" in said.text
    assert "drops the tool definitions" in said.text


@pytest.mark.parametrize(
    ("template", "row", "warning"),
    [
        ("mistral", chat(system("Be kind"), user("a"), assistant("b"), system("Now"), user("c")), "drops system turns"),
        ("mistral", WITH_TOOLS, "drops the results of tools"),
        ("llama3", chat(user("a"), assistant("One moment.", tool_calls=[CALL])), "drops the text that comes with"),
        ("chatml", chat(user("a"), assistant("b", reasoning_content="hm")), "drops the reasoning in the last round"),
        ("chatml", chat(user("a"), assistant("b", thinking="hm")), "drops the reasoning in the last round"),
        ("chatml", chat(user("a"), assistant("b<|im_end|>")), "holds the token that ends a turn"),
    ],
)
def test_what_a_template_loses_is_reported(load, said, template, row, warning):
    load([row], tiny_tokenizer(template))
    assert warning in said.text
    assert "rows.jsonl, line 1" in said.text


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("{% for m in messages %}{{ m.content }}\n{% endfor %}", "would not learn to stop"),
        ("{% for m in messages %}{{ m.content }}<|done|>{% endfor %}", "'<|done|>', which is not a special token"),
        ("{% for m in messages %}{{ m.content | upper }}</s>{% endfor %}", "cannot be found"),
        ("{% for m in messages %}{{ m.content }}{{ m.content | length }}</s>{% endfor %}", "rewrites the messages"),
        ("{% for m in messages %}{{ m.content }}{{ '</s>' if loop.last else '' }}{% endfor %}", "close message 2"),
        ("{% for m in messages %}", "not valid Jinja, at line 1"),
        ("{{ messages.__class__.__mro__ }}", "unsafe"),
    ],
)
def test_a_template_whose_spans_cannot_be_found_stops_the_run(load, source, message):
    with pytest.raises(UsageError) as error:
        load([chat(user("a"), assistant("b"), user("c"), assistant("d"))], tiny_tokenizer(source))
    assert message in str(error.value)


@pytest.mark.parametrize(("adds", "opening"), [("<s> $A", "<s>"), ("$A", "")])
def test_a_base_model_gets_a_stated_template_that_is_saved_with_it(load, said, tmp_path, adds, opening):
    tokenizer = tiny_tokenizer(adds=adds)
    [example] = load([chat(user("Hello"), assistant("Yes"))], tokenizer).train
    assert tokenizer.decode(example["input_ids"]) == f"{opening}### User:\nHello\n\n### Assistant:\nYes</s>"
    assert example["labels"][-1] == tokenizer.pad_token_id == tokenizer.eos_token_id
    assert "no chat template, so the bundled chat template 'plain' is used" in said.text

    tokenizer.save_pretrained(tmp_path / "saved")
    saved = type(tokenizer).from_pretrained(tmp_path / "saved")
    prompt = saved.apply_chat_template([user("Hello")], add_generation_prompt=True)["input_ids"]
    assert prompt == example["input_ids"][example["labels"] == -100].tolist()


def test_a_template_is_named_by_file_by_text_or_by_name(load, write):
    source = tiny_tokenizer("gemma").chat_template
    files = write(source, "own.jinja"), write(json.dumps({"chat_template": source}), "tokenizer_config.json")
    for choice, closer in [*((str(c), "<end_of_turn>") for c in (source, *files)), ("chatml", "<|im_end|>")]:
        tokenizer = tiny_tokenizer("llama3")
        [example] = load([chat(user("a"), assistant("b"))], tokenizer, chat_template=choice).train
        assert trained(example, tokenizer) == [f"b{closer}"]
        assert closer in tokenizer.chat_template
    with pytest.raises(UsageError, match=r"--chat_template chatlm: No such file.*chatml, plain"):
        load([], tiny_tokenizer(), chat_template="chatlm")


def test_a_model_with_a_template_for_tools_uses_it_where_there_are_tools(load):
    tokenizer = tiny_tokenizer()
    own = {"default": tiny_tokenizer("chatml").chat_template, "tool_use": tiny_tokenizer("qwen3").chat_template}
    tokenizer.chat_template = own
    plain, with_tools = load([chat(user("a"), assistant("b")), WITH_TOOLS], tokenizer).train
    assert trained(plain, tokenizer) == ["b<|im_end|>"]
    assert CALL_TEXT in trained(with_tools, tokenizer)[0]
    assert tokenizer.chat_template == own


def test_train_on_prompt_trains_all_but_the_first_token(load):
    [example] = load([chat(user("a"), assistant("b"))], tiny_tokenizer("gemma"), train_on_prompt=True).train
    assert example["labels"].tolist() == [-100, *example["input_ids"][1:]]


def test_a_tokenizer_without_offsets_gives_the_same_spans(load):
    from transformers import ByT5Tokenizer

    tokenizer = ByT5Tokenizer(extra_ids=0)
    messages = [user("é?"), assistant("é!"), user("b"), assistant("c")]
    [example] = load([chat(*messages)], tokenizer).train
    assert example["input_ids"].tolist() == tokenizer.apply_chat_template(messages)["input_ids"]
    assert trained(example, tokenizer) == ["é!</s>", "c</s>"]

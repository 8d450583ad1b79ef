"""`finetune export --format gguf`, against transformers on one side and the real llama.cpp and Ollama on the other."""

import json
import sys

import gguf
import pytest
import torch
from huggingface_hub import ModelCard
from peft import LoraConfig, get_peft_model
from transformers import AutoTokenizer

from engines.errors import UsageError
from finetune.inputs.chat.template import TRAINED_WITH_KWARGS, TRAINED_WITHOUT_TEMPLATE, choose_template
from tests.support import plain_peft
from tests.support.adapter_jobs import CHATS, NO_TRIAL, export, fine_tune
from tests.support.chats import assistant, system, user
from tests.support.classifiers import save_base
from tests.support.gguf_models import STOP, TEXT, save_model, tokenizer_like
from tests.support.model_servers import Ollama, llama_server, program

CHAT = [user("Hello 12345"), assistant("it's 3.14!"), user(TEXT.strip())]
QUESTION = CHATS[0]["messages"][:1]
INSTRUCT = (
    "{{ bos_token }}{% for m in messages %}"
    "{{ '[INST] ' + m.content + '[/INST]' if m.role == 'user' else ' ' + m.content + eos_token }}{% endfor %}"
)
THETA = {"rope_theta": 500.0}
LINEAR = THETA | {"rope_type": "linear", "factor": 4.0}
YARN = THETA | {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 128}
LLAMA3 = YARN | {"rope_type": "llama3", "low_freq_factor": 1.0, "high_freq_factor": 4.0}
GEMMA = {"head_dim": 32, "query_pre_attn_scalar": 32, "sliding_window": 8}
CAPS = {"attn_logit_softcapping": 2.0, "final_logit_softcapping": 3.0}


def gemma3(rope):
    local = {"rope_type": "default", "rope_theta": 50.0}
    return GEMMA | {"num_hidden_layers": 6, "rope_parameters": {"full_attention": rope, "sliding_attention": local}}


# The model's type and config, and the kinds of its tokenizer and its template.
MODELS = {
    "llama2": ("llama", {"rope_parameters": LINEAR, "attention_bias": True, "mlp_bias": True}, "llama2", "chatml"),
    "llama3": ("llama", {"rope_parameters": LLAMA3, "tie_word_embeddings": True}, "llama3", "llama3"),
    "smollm2": ("llama", {"rope_parameters": YARN | {"attention_factor": 1.5}}, "smollm", "chatml"),
    "gpt2_words": ("llama", {}, "gpt2", "chatml"),
    "mistral": ("mistral", {"sliding_window": None}, "mistral", INSTRUCT),
    "nemo": ("mistral", {"head_dim": 32}, "tekken", INSTRUCT),
    "prepend": ("llama", {}, "prepend", INSTRUCT),
    "qwen2": ("qwen2", {"rope_parameters": YARN}, "qwen", "chatml"),
    "qwen3": ("qwen3", {"head_dim": 32, "tie_word_embeddings": True}, "qwen", "qwen3"),
    "smollm3": ("smollm3", {"num_hidden_layers": 4}, "smollm3", "chatml"),
    "gemma": ("gemma", {"head_dim": 32}, "gemma", "gemma"),
    "gemma2": ("gemma2", GEMMA | CAPS | {"rope_parameters": LINEAR}, "gemma", "gemma"),
    "gemma3_text": ("gemma3_text", gemma3(YARN) | {"tie_word_embeddings": False}, "gemma", "gemma"),
    "gemma3": ("gemma3", gemma3(LINEAR), "gemma", "gemma"),
}


def to_gguf(source, folder, *flags):
    return export(source, folder, "--format", "gguf", *flags) / "model.gguf"


def prompt_ids(tokenizer, messages, **variables):
    return tokenizer.apply_chat_template(messages, add_generation_prompt=True, **variables)["input_ids"]


def served_ids(server, messages, **body):
    prompt = server.post("/apply-template", messages=messages, **body)["prompt"]
    return server.post("/tokenize", content=prompt, add_special=True)["tokens"]


@torch.no_grad()
def worst_error(top, model, ids):
    """Of the log-probabilities of the likeliest next tokens, which are given by id."""
    expected = model(torch.tensor([ids])).logits[0, -1].log_softmax(-1)
    assert len(top) == 20
    return max(abs(entry["logprob"] - expected[entry["id"]].item()) for entry in top)


def likeliest(server, ids):
    # A prompt's next token may be half a character, for which the server holds its probabilities back.
    answer = server.post("/completion", prompt=ids, n_predict=1, n_probs=20, grammar='root ::= "a"')
    return answer["completion_probabilities"][0]["top_logprobs"]


@pytest.mark.parametrize("name", MODELS)
def test_llama_cpp_gives_the_tokens_and_log_probabilities_of_transformers(name, tmp_path):
    program("llama-server")
    model_type, config, *kinds = MODELS[name]
    model = save_model(tmp_path / "model", model_type, tokenizer_like(*kinds), **config)
    tokenizer = AutoTokenizer.from_pretrained(tmp_path / "model")
    path = to_gguf(tmp_path / "model", tmp_path / "out", "--quantization", "f32")
    ids = prompt_ids(tokenizer, CHAT)
    with llama_server(path) as server:
        assert served_ids(server, CHAT) == ids
        after_marker = f"[INST]{TEXT}"
        tokens = server.post("/tokenize", content=after_marker)["tokens"]
        assert tokens == tokenizer.encode(after_marker, add_special_tokens=False)
        # llama.cpp takes Gemma's GELU from a table in fp16.
        assert worst_error(likeliest(server, ids), model, ids) < (1e-2 if "gemma" in name else 1e-3)
        forced = [[tokenizer.convert_tokens_to_ids(STOP), 100]]
        answer = server.post("/v1/chat/completions", messages=CHAT, logit_bias=forced, max_tokens=4)
    assert answer["usage"]["prompt_tokens"] == len(ids)
    assert (answer["choices"][0]["finish_reason"], answer["usage"]["completion_tokens"]) == ("stop", 1)


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    """An adapter that has learned to answer, in a template with a new stop token, on a base with tied embeddings."""
    folder = tmp_path_factory.mktemp("adapter")
    save_model(folder / "base", "llama", tokenizer_like("llama3"), tie_word_embeddings=True)
    template = choose_template("chatml", tokenizer_like("llama3")).source.replace("<|im_end|>", "<|new|>")
    flags = ["--use_peft", "--chat_template", template, "--added_special_tokens", "<|new|>", *NO_TRIAL]
    steps = ["--max_steps", 40, "--save_steps", 40, "--eval_steps", 40, "--sample_answers", 0]
    return fine_tune(folder / "base", folder / "run", *flags, *steps)


@pytest.fixture(scope="module")
def trained(run):
    """The run's model in peft, the tokens of a question, and the answer that it gives before it stops."""
    model, tokenizer = plain_peft.adapted(run.with_name("base"), run), AutoTokenizer.from_pretrained(run)
    ids, stop = prompt_ids(tokenizer, QUESTION), tokenizer.convert_tokens_to_ids("<|new|>")
    *answer, last = model.generate(torch.tensor([ids]), max_new_tokens=20, eos_token_id=stop)[0, len(ids) :].tolist()
    assert answer and last == stop
    return model, ids, tokenizer.decode(answer)


def test_a_trained_adapter_is_merged_and_its_answer_stops(run, trained, tmp_path):
    model, ids, answer = trained
    path = to_gguf(run, tmp_path / "out", "--quantization", "f32")
    assert {file.name for file in path.parent.iterdir()} == {"model.gguf", "Modelfile", "README.md"}
    card = ModelCard.load(path.with_name("README.md"))
    assert card.data.library_name == "gguf" and "llama-server" in card.text and "merged in" in card.text
    with llama_server(path) as server:
        assert worst_error(likeliest(server, ids), model, ids) < 1e-3
        (choice,) = server.post("/v1/chat/completions", messages=QUESTION, temperature=0, max_tokens=40)["choices"]
    assert (choice["message"]["content"], choice["finish_reason"]) == (answer, "stop")


def assert_same_file_as_from_a_merged_export(source, folder):
    merged = export(source, folder / "merged", "--merge")
    direct, indirect = to_gguf(source, folder / "direct/out"), to_gguf(merged, folder / "indirect/out")
    assert direct.read_bytes() == indirect.read_bytes()
    return {tensor.name for tensor in gguf.GGUFReader(direct).tensors}


def test_a_checkpoint_of_a_full_model_is_exported(tmp_path):
    save_model(tmp_path / "base", "qwen3", tokenizer_like("qwen", "chatml"))
    run = fine_tune(tmp_path / "base", tmp_path / "run", *NO_TRIAL, "--sample_answers", 0)
    assert_same_file_as_from_a_merged_export(run / "checkpoint-1", tmp_path)


@pytest.mark.parametrize(("name", "target"), [("gemma3", "q_proj"), ("llama3", "lm_head")])
def test_tied_embeddings_are_stored_once_unless_an_adapter_unties_them(name, target, tmp_path):
    model_type, config, *kinds = MODELS[name]
    model = save_model(tmp_path / "base", model_type, tokenizer_like(*kinds), **config)
    model.name_or_path = str(tmp_path / "base")
    lora = LoraConfig(target_modules=[target], init_lora_weights=False, task_type="CAUSAL_LM")
    get_peft_model(model, lora).save_pretrained(tmp_path / "adapter")
    names = assert_same_file_as_from_a_merged_export(tmp_path / "adapter", tmp_path)
    assert ("output.weight" in names) == (target == "lm_head")


@pytest.mark.parametrize(
    ("flags", "kind", "relative"), [((), "BF16", 2**-8), (("f16",), "F16", 2**-10), (("Q8_0",), "Q8_0", 2**-7)]
)
def test_each_type_holds_the_weights_to_its_precision(flags, kind, relative, tmp_path):
    """Rows of 48 values do not fill Q8_0's blocks of 32."""
    model = save_model(tmp_path / "model", "qwen2", tokenizer_like("qwen"), intermediate_size=48)
    path = to_gguf(tmp_path / "model", tmp_path / "out", *(("--quantization", *flags) if flags else ()))
    stored = {tensor.name: tensor for tensor in gguf.GGUFReader(path).tensors}
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.QWEN2, 2)
    for key, expected in model.state_dict().items():
        tensor = stored.pop(names.get_name(key, try_suffixes=(".weight", ".bias")))
        is_ragged = kind == "Q8_0" and "down_proj" in key
        assert tensor.tensor_type.name == ("F32" if expected.ndim == 1 else "BF16" if is_ragged else kind)
        values = torch.tensor(gguf.dequantize(tensor.data, tensor.tensor_type))
        torch.testing.assert_close(values, expected, rtol=0, atol=relative * expected.abs().max().item())
    assert not stored


def test_a_k_quant_is_made_by_llama_quantize(tmp_path):
    program("llama-quantize")
    model = save_model(tmp_path / "model", "llama", tokenizer_like("smollm"), hidden_size=256, num_hidden_layers=1)
    path = to_gguf(tmp_path / "model", tmp_path / "out", "--quantization", "q6_k")
    assert [file.name for file in path.parent.glob("*.gguf")] == ["model.gguf"]
    head = next(tensor for tensor in gguf.GGUFReader(path).tensors if tensor.name == "output.weight")
    assert head.tensor_type.name == "Q6_K"
    values = torch.tensor(gguf.dequantize(head.data, head.tensor_type))
    torch.testing.assert_close(values, model.lm_head.weight.detach(), rtol=0, atol=0.03)


@pytest.mark.parametrize("name", ["plain", "chatml"])
def test_llama_cpp_runs_the_bundled_templates(name, tmp_path):
    program("llama-server")
    tokenizer = tokenizer_like("llama3")
    tokenizer.chat_template = choose_template(name, tokenizer).source
    save_model(tmp_path / "model", "llama", tokenizer)
    function = {"name": "add", "description": "Add.", "parameters": {"type": "object", "properties": {}}}
    tools, messages = [{"type": "function", "function": function}], [system("Be brief."), *CHAT]
    with llama_server(to_gguf(tmp_path / "model", tmp_path / "out")) as server:
        assert served_ids(server, messages) == prompt_ids(tokenizer, messages)
        assert served_ids(server, messages, tools=tools) == prompt_ids(tokenizer, messages, tools=tools)


def test_the_template_keeps_the_variables_that_it_was_trained_with(tmp_path):
    program("llama-server")
    template = (
        "{{ bos_token }}{{ date_string if date_string is defined else 'No date.' }}{{ persona }}"
        "{{ messages[-1].content }}{{ '<think>' if enable_thinking else '</think>' }}"
    )
    tokenizer, variables = tokenizer_like("qwen", template), {"enable_thinking": False, "persona": 'It\'s "me".\n'}
    tokenizer.init_kwargs[TRAINED_WITH_KWARGS] = variables
    save_model(tmp_path / "model", "qwen2", tokenizer)
    with llama_server(to_gguf(tmp_path / "model", tmp_path / "out")) as server:
        assert served_ids(server, CHAT) == prompt_ids(tokenizer, CHAT, **variables)
    assert not (tmp_path / "out" / "Modelfile").exists()


@pytest.mark.parametrize(("condition", "asked"), [("enable_thinking", True), ("enable_thinking is not false", False)])
def test_llama_cpp_may_turn_thinking_off_but_not_on(condition, asked, tmp_path):
    """It turns it on unasked for a template that it takes for a thinking model's, such as QwQ's."""
    program("llama-server")
    template = "{{ messages[-1].content }}{{ '<think>' if " + condition + " else '</think>' }}"
    tokenizer = tokenizer_like("qwen", template)
    save_model(tmp_path / "model", "qwen2", tokenizer)
    with llama_server(to_gguf(tmp_path / "model", tmp_path / "out")) as server:
        served = served_ids(server, CHAT, chat_template_kwargs={"enable_thinking": asked})
    assert served == prompt_ids(tokenizer, CHAT, enable_thinking=False)


def test_a_model_of_plain_text_has_no_template(tmp_path):
    tokenizer = tokenizer_like("mistral", "chatml")
    tokenizer.init_kwargs[TRAINED_WITHOUT_TEMPLATE] = True
    save_model(tmp_path / "model", "mistral", tokenizer, sliding_window=128)
    path = to_gguf(tmp_path / "model", tmp_path / "out")
    assert 'TEMPLATE """{{ .Prompt }}"""' in path.with_name("Modelfile").read_text()
    fields = gguf.GGUFReader(path).fields
    assert "tokenizer.chat_template" not in fields
    assert fields["llama.context_length"].contents() == 128
    with llama_server(path) as server:
        assert server.post("/tokenize", content=TEXT[:20], add_special=True)["tokens"] == tokenizer.encode(TEXT[:20])


@pytest.fixture(scope="module")
def ollama(tmp_path_factory):
    with Ollama(tmp_path_factory.mktemp("ollama")).serving() as server:
        yield server


def test_ollama_answers_as_trained_and_stops(ollama, run, trained, tmp_path):
    _, ids, answer = trained
    ollama.create("trained", to_gguf(run, tmp_path / "out").with_name("Modelfile"))
    reply = ollama.chat("trained", QUESTION, options={"num_predict": 40})
    assert (reply["message"]["content"], reply["done_reason"]) == (answer, "stop")
    assert reply["prompt_eval_count"] == len(ids)


AWKWARD = (
    '{% for m in messages %}{{ m.role }}"""\nSYSTEM {{ "{{ .Prompt }}" }}\\\t\u2028😀 {{ m.content }}"{% endfor %}'
    '{% if add_generation_prompt %}assistant""{% endif %}'
)


@pytest.mark.parametrize("template", ["chatml", "llama3", "mistral", "gemma", AWKWARD], ids=lambda text: text[:7])
def test_ollama_renders_the_trained_template(ollama, template, tmp_path):
    tokenizer = tokenizer_like("llama3", template)
    save_model(tmp_path / "model", "llama", tokenizer)
    ollama.create("templated", to_gguf(tmp_path / "model", tmp_path / "out").with_name("Modelfile"))
    for messages in (CHAT[:1], CHAT, [system("Rhyme."), *CHAT[:1]], [system("Rhyme."), *CHAT]):
        same = messages
        if template == "gemma" and messages[0]["role"] == "system":
            same = [user(f"Rhyme.\n\n{CHAT[0]['content']}"), *messages[2:]]
        trained = tokenizer.apply_chat_template(same, add_generation_prompt=True, tokenize=False)
        assert ollama.prompt("templated", messages) == trained.removeprefix("<s>")
    assert ollama.chat("templated", CHAT)["prompt_eval_count"] == len(prompt_ids(tokenizer, CHAT))


def test_a_template_that_ollama_cannot_follow_is_reported(tmp_path, caplog):
    numbered = "{% for m in messages %}{{ loop.index }}. {{ m.content }}</s>{% endfor %}"
    save_model(tmp_path / "model", "llama", tokenizer_like("gpt2", numbered))
    to_gguf(tmp_path / "model", tmp_path / "out")
    assert "The Modelfile's template differs from the trained one" in caplog.text


@pytest.mark.parametrize(
    ("model_type", "config", "kind", "flags", "message"),
    [
        ("gpt_neox", {}, "gpt2", (), "gpt_neox is not one of .* --llama_cpp_dir"),
        ("llama", {}, "unknown", (), r"rule for splitting text \(Split, ByteLevel\) is not one that is known"),
        ("llama", {"hidden_act": "relu"}, "gpt2", (), "the activation relu"),
        ("qwen2", {"rope_parameters": LLAMA3}, "gpt2", (), "llama3 RoPE"),
        ("llama", {"rope_parameters": YARN | {"beta_fast": 8.0}}, "gpt2", (), "beta_fast 8"),
        ("qwen3", {"attention_bias": True}, "gpt2", (), "attention_bias"),
        ("smollm3", {"no_rope_layers": [0, 1]}, "gpt2", (), "no_rope_layers"),
        ("gemma2", GEMMA | {"query_pre_attn_scalar": 8}, "gemma", (), "query_pre_attn_scalar of 8"),
        ("gemma2", GEMMA | {"layer_types": ["full_attention"] * 2}, "gemma", (), "layer_types"),
        ("gemma2", GEMMA | {"tie_word_embeddings": False}, "gemma", (), "no output layer apart from its embeddings"),
        ("llama", {}, "gpt2", ("--quantization", "q4_k_m"), "needs llama.cpp's llama-quantize"),
        ("llama", {}, "gpt2", ("--dtype", "float16"), "--dtype has no effect .* --quantization"),
        ("llama", {}, "gpt2", ("--llama_cpp_dir", "nowhere"), "nowhere: no such folder"),
    ],
)
def test_what_llama_cpp_would_get_wrong_is_refused(model_type, config, kind, flags, message, tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", str(tmp_path))
    save_model(tmp_path / "model", model_type, tokenizer_like(kind), **config)
    with pytest.raises(UsageError, match=message):
        to_gguf(tmp_path / "model", tmp_path / "out", *flags)
    assert [path.name for path in tmp_path.iterdir()] == ["model"]


def test_other_refusals_name_the_way_out(tmp_path, monkeypatch):
    save_base(tmp_path / "encoder")
    with pytest.raises(UsageError, match="is for causal language models"):
        to_gguf(tmp_path / "encoder", tmp_path / "out")
    with pytest.raises(UsageError, match="--quantization needs --format gguf"):
        export(tmp_path / "encoder", tmp_path / "out", "--quantization", "q8_0")
    model = save_model(tmp_path / "model", "llama", tokenizer_like("gpt2"))
    model.lm_head.weight.data[0, 0] = 1e6
    model.save_pretrained(tmp_path / "model")
    with pytest.raises(UsageError, match=r"lm_head\.weight has values too large for float16"):
        to_gguf(tmp_path / "model", tmp_path / "out", "--quantization", "f16")
    monkeypatch.setitem(sys.modules, "gguf", None)
    with pytest.raises(UsageError, match=r"pip install 'ds-finetune\[gguf\]'"):
        to_gguf(tmp_path / "model", tmp_path / "out")
    assert not (tmp_path / "out").exists()


CONVERTER = """
import argparse, json, os, gguf
parser = argparse.ArgumentParser()
for name in ("model", "--outfile", "--outtype", "--model-name"):
    parser.add_argument(name)
flags = parser.parse_args()
if flags.outtype == "f16":
    raise SystemExit("Model GPTNeoXForCausalLM is not supported")
writer = gguf.GGUFWriter(flags.outfile, "gptneox")
writer.add_description(json.dumps([flags.outtype, flags.model_name, os.listdir(flags.model)]))
gguf.SpecialVocab(flags.model).add_to_gguf(writer)
writer.write_header_to_file()
writer.write_kv_data_to_file()
"""


def test_another_architecture_goes_to_the_converter_of_a_checkout(tmp_path):
    """No package has llama.cpp's converter, so a script with its flags stands in for it."""
    (tmp_path / "convert_hf_to_gguf.py").write_text(CONVERTER)
    tokenizer = tokenizer_like("gpt2", "chatml")
    tokenizer.init_kwargs[TRAINED_WITH_KWARGS] = {"tone": "dry"}
    save_model(tmp_path / "model", "gpt_neox", tokenizer)
    tokenizer.save_pretrained(tmp_path / "model", save_jinja_files=False)
    with pytest.raises(UsageError, match="could not convert the model:\nModel GPTNeoXForCausalLM is not supported"):
        to_gguf(tmp_path / "model", tmp_path / "out", "--llama_cpp_dir", tmp_path, "--quantization", "f16")
    (python := tmp_path / ".venv/bin/python").parent.mkdir(parents=True)
    python.write_text(f'#!/bin/sh\ntouch "$0.used"\nexec "{sys.executable}" "$@"\n')
    python.chmod(0o755)
    path = to_gguf(tmp_path / "model", tmp_path / "out", "--llama_cpp_dir", tmp_path)
    assert python.with_suffix(".used").exists()
    fields = gguf.GGUFReader(path).fields
    assert fields["tokenizer.chat_template"].contents().startswith("{% set tone = 'dry' %}")
    stored_type, name, files = json.loads(fields["general.description"].contents())
    assert (stored_type, name) == ("bf16", "out")
    assert {"config.json", "model.safetensors", "tokenizer.json", "chat_template.jinja"} <= set(files)
    assert {file.name for file in path.parent.iterdir()} == {"model.gguf", "Modelfile", "README.md"}

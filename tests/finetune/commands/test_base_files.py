"""A saved model means the same to transformers 4.57 as to version 5, and keeps its base model's files."""

import copy
import json
import shutil
import string

import pytest
import transformers

from engines.models import config_file
from engines.models.tokenizer_files import TokenizerFiles
from finetune import cli
from finetune.inputs.chat.template import TRAINED_WITH_KWARGS, TRAINED_WITHOUT_TEMPLATE
from tests.support import transformers_4
from tests.support.clm_job import ROOT

pytestmark = pytest.mark.skipif(not transformers_4.FOLDER.exists(), reason="`make install` adds transformers 4.57")

_SIZES = {"vocab_size": 401, "hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2, "pad_token_id": 0}
_SIZES |= {"num_attention_heads": 2, "max_position_embeddings": 512, "bos_token_id": 1, "eos_token_id": 2}
_LLAMA3 = {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
_LINEAR = {"rope_type": "linear", "factor": 8.0}
_ROPE = {
    "llama": {"rope_theta": 100_000.0, "rope_scaling": _LLAMA3 | {"original_max_position_embeddings": 64}},
    "qwen3": {"rope_theta": 5e6},
    "phi": {"rope_theta": 30_000.0, "partial_rotary_factor": 0.25},
    "gpt_neox": {"rotary_emb_base": 40_000, "rotary_pct": 0.5},
    "gemma3_text": {"rope_theta": 2e6, "rope_local_base_freq": 20_000.0, "rope_scaling": _LINEAR},
    "modernbert": {"global_rope_theta": 80_000.0, "local_rope_theta": 5_000.0},
}
_CONFIGS = {name: {"model_type": name, **_SIZES, **rope} for name, rope in _ROPE.items()}
_CONFIGS["gemma3"] = {"model_type": "gemma3", "text_config": _SIZES | _ROPE["gemma3_text"]}


def _run(*words):
    assert cli.main(list(map(str, words))) == 0


def _save(config, tokenizer, base, folder):
    folder.mkdir()
    config_file.write(config, base and json.loads((base / "config.json").read_text()), folder)
    TokenizerFiles(tokenizer).write(folder)


def _save_t5_with_a_new_end_token(root):
    pieces = [(piece, -1.0) for piece in ("<pad>", "</s>", "<unk>", "▁", *string.ascii_letters)]
    transformers.T5Tokenizer(pieces, extra_ids=2).save_pretrained(root / "t5")
    transformers.T5Config().save_pretrained(root / "t5")
    shutil.copy(root / "pieces.model", root / "t5/spiece.model")
    tokenizer = transformers.AutoTokenizer.from_pretrained(root / "t5")
    tokenizer.add_special_tokens({"eos_token": "<|stop|>"})
    _save(transformers.T5Config(), tokenizer, root / "t5", root / "t5-changed")


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    """Base models that version 4 wrote, and what this toolkit makes of them."""
    root = tmp_path_factory.mktemp("models")
    transformers_4.call(transformers_4.write_bases, root, _CONFIGS, ROOT / "data/clm_train.jsonl")
    for name in _CONFIGS:
        base = root / name
        config, tokenizer = (
            transformers.AutoConfig.from_pretrained(base),
            transformers.AutoTokenizer.from_pretrained(base),
        )
        _save(config, tokenizer, base, root / f"{name}-kept")
        _save(config, tokenizer, None, root / f"{name}-from-memory")
        tokenizer.add_tokens(["gearbox"])
        tokenizer.add_special_tokens({"eos_token": "<|stop|>"})
        tokenizer.chat_template = "{{ messages }}"
        if name in ("qwen3", "gemma3"):
            rope = config.get_text_config().rope_parameters
            rope.get("full_attention", rope).update(rope_type="linear", factor=16.0, rope_theta=9e6)
        _save(config, tokenizer, base, root / f"{name}-changed")

    _save_t5_with_a_new_end_token(root)
    base, weights = root / "llama", root / "released"
    transformers.AutoModelForCausalLM.from_config(transformers.AutoConfig.from_pretrained(base)).save_pretrained(
        weights
    )
    transformers.AutoTokenizer.from_pretrained(base).save_pretrained(weights)
    shutil.copy(weights / "model.safetensors", base)
    flags = ["--model_name_or_path", base, "--train_file", ROOT / "data/clm_train.jsonl", "--max_train_samples", 4]
    flags += ["--max_steps", 1, "--save_steps", 1, "--bf16", "false", "--sample_answers", 0, "--save_in_background"]
    flags += ["--chat_template_kwargs", '{"enable_thinking": false}']
    _run("clm", *flags, "--output_dir", root / "final")
    _run("clm", *flags, "--output_dir", root / "lora", "--use_peft")
    _run("export", root / "final/checkpoint-1", "--output_dir", root / "exported", "--dtype", "float32")
    _run("export", root / "lora", "--merge", "--output_dir", root / "merged")
    _run("export", weights, "--output_dir", root / "released-exported")
    return root


@pytest.fixture(scope="module")
def read(root):
    unread = ("lora", "released", "t5")
    folders = {path.name: path for path in root.iterdir() if path.is_dir() and path.name not in unread}
    return transformers_4.call(transformers_4.read, folders)


def _tokenizer_config(folder):
    return json.loads((folder / "tokenizer_config.json").read_text())


def _rope(reading, name):
    config = reading["config"].get("text_config", reading["config"])
    return {key: config[key] for key in _ROPE["gemma3_text" if name == "gemma3" else name]}


@pytest.mark.parametrize("name", _CONFIGS)
def test_an_unchanged_model_keeps_its_files(root, read, name):
    assert read[f"{name}-kept"] == read[name]
    for path in (root / name).iterdir():
        if path.name == "config.json":
            assert json.loads((root / f"{name}-kept" / path.name).read_text()) == json.loads(path.read_text())
        elif path.suffix != ".safetensors":
            assert (root / f"{name}-kept" / path.name).read_bytes() == path.read_bytes()


@pytest.mark.parametrize("name", _CONFIGS)
def test_a_model_with_no_base_files_has_its_rope_under_the_older_keys_too(read, name):
    assert _rope(read[f"{name}-from-memory"], name) == _rope(read[name], name)


@pytest.mark.parametrize("name", _CONFIGS)
def test_changes_reach_both_versions(root, read, name):
    folder, changed = root / f"{name}-changed", read[f"{name}-changed"]
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    assert changed["special"]["eos_token"] == tokenizer.eos_token == "<|stop|>"
    assert changed["template"] == tokenizer.chat_template == "{{ messages }}"
    assert changed["ids"][0] == read[name]["ids"][0]
    assert changed["ids"][1][-2:] == tokenizer.convert_tokens_to_ids(["gearbox", "<|stop|>"])
    assert (folder / ("tokenizer.model" if name == "llama" else "merges.txt")).exists()
    if name in ("qwen3", "gemma3"):
        config = changed["config"].get("text_config", changed["config"])
        assert (config["rope_theta"], config["rope_scaling"]) == (9e6, {"rope_type": "linear", "factor": 16.0})
        rope = transformers.AutoConfig.from_pretrained(folder).get_text_config().rope_parameters
        assert rope.get("full_attention", rope) == {"rope_type": "linear", "factor": 16.0, "rope_theta": 9e6}


@pytest.mark.parametrize("name", ["final", "exported", "merged"])
def test_final_models_and_exports_keep_the_bases_tokenizer_and_rope(root, read, name):
    assert _rope(read[name], "llama") == _ROPE["llama"]
    assert {**read[name], "config": None} == {**read["llama"], "config": None}
    assert (root / name / "tokenizer.model").read_bytes() == (root / "llama/tokenizer.model").read_bytes()
    assert _tokenizer_config(root / name)[TRAINED_WITH_KWARGS] == {"enable_thinking": False}


def test_a_record_of_training_is_added_to_the_bases_config_and_removed_from_it(root, tmp_path):
    tokenizer = transformers.AutoTokenizer.from_pretrained(root / "final")
    del tokenizer.init_kwargs[TRAINED_WITH_KWARGS]
    tokenizer.init_kwargs[TRAINED_WITHOUT_TEMPLATE] = True
    TokenizerFiles(tokenizer).write(tmp_path)
    assert _tokenizer_config(tmp_path) == _tokenizer_config(root / "llama") | {TRAINED_WITHOUT_TEMPLATE: True}


def test_t5_with_a_new_end_token_keeps_its_sentencepiece_model_and_ends_inputs_as_in_training(root, read):
    folder = root / "t5-changed"
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    assert tokenizer.eos_token == read["t5-changed"]["special"]["eos_token"] == "<|stop|>"
    assert tokenizer.encode("a")[-1] == read["t5-changed"]["ids"][0][-1] == tokenizer.convert_tokens_to_ids("</s>")
    assert (folder / "spiece.model").read_bytes() == (root / "pieces.model").read_bytes()
    assert _tokenizer_config(folder)["added_tokens_decoder"][str(tokenizer.eos_token_id)]["content"] == "<|stop|>"


def test_another_vocabulary_leaves_the_bases_files_out(root, tmp_path):
    tokenizer = transformers.AutoTokenizer.from_pretrained(root / "llama")
    tokenizer.backend_tokenizer.model = transformers.LlamaTokenizer().backend_tokenizer.model
    TokenizerFiles(tokenizer).write(tmp_path)
    assert not (tmp_path / "tokenizer.model").exists()


def test_a_quantisation_that_was_undone_is_dropped_and_labels_replace_the_bases(root, tmp_path):
    plain, fp8 = json.loads((root / "gemma3/config.json").read_text()), {"quantization_config": {"quant_method": "fp8"}}
    base = plain | fp8 | {"text_config": plain["text_config"] | fp8, "id2label": {"0": "a", "1": "b", "2": "c"}}
    labels = {"id2label": {"0": "score"}, "label2id": {"score": 0}}
    config_file.write(transformers.Gemma3Config.from_dict(copy.deepcopy(plain | labels)), base, tmp_path)
    assert json.loads((tmp_path / "config.json").read_text()) == plain | labels


def test_an_export_respells_a_folder_that_version_5_wrote(read):
    assert _rope(read["released-exported"], "llama") == _ROPE["llama"]
    assert read["released-exported"]["special"] == read["llama"]["special"]

"""TRL's options for special tokens, masks and the 4-bit format mean the same here, and are kept."""

import json

import pytest
import torch
import transformers

import engines
from engines.models.loading import load_model
from engines.models.quantised_linear import FourBitLinear
from finetune import reward
from finetune.inputs.clm.examples import load_clm_examples
from finetune.inputs.clm.options import ClmDataOptions
from tests.support import chats, runs, tiny
from tests.support.adapter_jobs import NO_TRIAL, fine_tune, read_json

QLORA = (*NO_TRIAL, "--use_peft", "--load_in_4bit", "--sample_answers", 0)
FP4 = ("--bnb_4bit_quant_type", "fp4", "--use_bnb_nested_quant", "false")


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    folder = tiny.save_causal_lm(tmp_path_factory.mktemp("base"))
    tokenizer = tiny.byte_tokenizer()
    tokenizer.add_tokens(["<|stop|>", "<|pad|>"], special_tokens=True)
    tokenizer.save_pretrained(folder)
    return folder


def test_the_end_and_padding_tokens_train_and_are_saved_as_in_trl(base, tmp_path):
    trl, datasets = pytest.importorskip("trl"), pytest.importorskip("datasets")
    rows, tokens = [{"prompt": "2 + 2 =", "completion": " 4"}], {"eos_token": "<|stop|>", "pad_token": "<|pad|>"}
    arguments = trl.SFTConfig(str(tmp_path / "trl"), use_cpu=True, bf16=False, report_to="none", **tokens)
    trainer = trl.SFTTrainer(str(base), arguments, train_dataset=datasets.Dataset.from_list(rows))
    (tmp_path / "rows.json").write_text(json.dumps(rows))
    flags = [*NO_TRIAL, "--sample_answers", 0, *(f"--{name}={token}" for name, token in tokens.items())]
    run = fine_tune(base, tmp_path / "run", *flags, data=tmp_path / "rows.json")

    with torch.no_grad():
        expected = trainer.model(**trainer.data_collator([trainer.train_dataset[0]])).loss.item()
    assert runs.history(run)[0]["loss"] == pytest.approx(expected, rel=1e-5)
    saved, theirs = transformers.GenerationConfig.from_pretrained(run), trainer.model.generation_config
    assert (saved.eos_token_id, saved.pad_token_id) == (theirs.eos_token_id, theirs.pad_token_id) == ([257, 256], 258)
    assert read_json(run / "config.json")["eos_token_id"] == trainer.model.config.eos_token_id
    assert transformers.AutoTokenizer.from_pretrained(run).special_tokens_map.items() >= tokens.items()


def test_a_token_outside_the_vocabulary_is_refused(base, tmp_path):
    with pytest.raises(engines.UsageError, match=r"--eos_token '<eos>' is not a token .*--added_special_tokens"):
        fine_tune(base, tmp_path / "run", "--eos_token", "<eos>")


def test_a_run_whose_release_ignored_the_padding_token_resumes_with_its_command(base, tmp_path):
    """That release left the flag out of its record, so a run without the flag stands for one of its runs."""
    (pairs := tmp_path / "pairs.jsonl").write_text(json.dumps({"prompt": "2 + 2 =", "chosen": " 4", "rejected": " 5"}))

    def train(name, *flags):
        words = ("--model_name_or_path", base, "--train_file", pairs, "--max_steps", 3, "--save_steps", 1)
        words += ("--packing", "false", "--bf16", "false", "--output_dir", tmp_path / name, *flags)
        reward.main(list(map(str, words)))
        return runs.history(tmp_path / name), read_json(tmp_path / name / "config.json")["pad_token_id"]

    padded, expected = ("--pad_token", "<|pad|>", "--resume_from_checkpoint"), train("old")
    assert train("resumed", *padded, tmp_path / "old/checkpoint-1") == expected
    assert train("again", *padded, tmp_path / "resumed/checkpoint-2") == expected
    assert train("new", *padded, "auto")[1] == 258 != expected[1]
    assert train("new", *padded, "auto")[1] == 258


@pytest.fixture(scope="module")
def fp4_run(base, tmp_path_factory):
    return fine_tune(base, tmp_path_factory.mktemp("fp4") / "run", *QLORA, *FP4, "--bnb_4bit_compute_dtype", "float32")


def test_an_adapter_is_loaded_on_the_weights_that_transformers_quantises(base, fp4_run):
    import bitsandbytes

    config = transformers.BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="fp4")
    theirs = transformers.AutoModelForCausalLM.from_pretrained(base, quantization_config=config, device_map="cpu")
    ours = load_model(engines.Pretrained(fp4_run), torch.device("cpu")).get_base_model()
    layers = {name: layer for name, layer in ours.named_modules() if isinstance(layer, FourBitLinear)}
    assert len(layers) == 14
    for name, layer in layers.items():
        packed = theirs.get_submodule(name.removesuffix(".base_layer")).weight
        assert torch.equal(layer.weight, bitsandbytes.functional.dequantize_4bit(packed.data, packed.quant_state))
        # ZeRO-3 lays its shards out by these.
        sizes = [[(each.numel(), each.dtype) for each in some] for some in (layer.empty_tensors(), layer.store.get())]
        assert sizes[0] == sizes[1]


def test_a_resume_needs_the_same_format(base, fp4_run, tmp_path):
    resume = ("--resume_from_checkpoint", fp4_run / "checkpoint-1")
    with pytest.raises(engines.UsageError, match=r"bits was 4 \(fp4, single\) and is now 4\."):
        fine_tune(base, tmp_path / "run", *QLORA, *resume)
    assert runs.history(fine_tune(base, tmp_path / "run", *QLORA, *FP4, *resume)) == runs.history(fp4_run)


TURNS = [chats.user("Hello there"), chats.assistant("Yes"), chats.user("the cat"), chats.assistant("sat on the mat")]
ROWS = {
    "chat": {"messages": TURNS},
    "turns": {"prompt": TURNS[:3], "completion": TURNS[3:]},
    "texts": {"prompt": "the cat", "completion": " sat"},
}
# TRL needs the marks, and here they have no effect.
MARKED = (
    "{% for m in messages %}<|im_start|>{{ m.role }}:{% if m.role == 'assistant' %}{% generation %}{{ m.content }}"
    "<|im_end|>{% endgeneration %}{% else %}{{ m.content }}<|im_end|>{% endif %}{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant:{% endif %}"
)


@pytest.mark.parametrize(
    ("shape", "assistant_only", "completion_only"),
    [
        *(("chat", True, False), ("chat", False, True), ("texts", False, True), ("texts", False, False)),
        *(("turns", False, None), ("turns", False, False), ("turns", True, False), ("turns", True, True)),
    ],
)
def test_the_same_tokens_are_trained_as_in_trl(shape, assistant_only, completion_only, tmp_path):
    trl, datasets = pytest.importorskip("trl"), pytest.importorskip("datasets")
    masks = {"assistant_only_loss": assistant_only, "completion_only_loss": completion_only}
    tokenizer = chats.tiny_tokenizer(None if shape == "texts" else MARKED, adds="$A")
    arguments = trl.SFTConfig(str(tmp_path), use_cpu=True, bf16=False, report_to="none", **masks)
    model, rows = tiny.causal_lm(vocab_size=len(tokenizer)), datasets.Dataset.from_list([ROWS[shape]])
    theirs = trl.SFTTrainer(model, arguments, train_dataset=rows, processing_class=tokenizer).train_dataset[0]
    (tmp_path / "rows.jsonl").write_text(json.dumps(ROWS[shape]))
    options = ClmDataOptions(train_file=tmp_path / "rows.jsonl", **masks)
    ours = load_clm_examples(options, tokenizer, model_limit=None, cache_dir=str(tmp_path), seed=0).train[0]
    assert ours["input_ids"].tolist() == theirs["input_ids"]
    assert ours["labels"].tolist()[1:] == theirs["labels"][1:]

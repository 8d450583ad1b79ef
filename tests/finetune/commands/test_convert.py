"""`finetune convert` keeps a config's meaning, and accounts for every key. The configs here are model-written."""

import dataclasses
import json
import textwrap

import pytest
import yaml
from transformers import AutoTokenizer

from finetune import cli
from finetune.inputs.chat.template import choose_template, keep_template
from finetune.inputs.clm.prompts import Prompter, read_prompts
from finetune.inputs.pairs.examples import load_pair_examples
from finetune.inputs.pairs.options import PairDataOptions
from finetune.inputs.readers import open_split
from finetune.jobs.clm.flags import ClmJob
from finetune.jobs.dpo.flags import DpoJob
from finetune.jobs.reward.flags import RewardJob
from tests.support import tiny
from tests.support.clm_job import ROOT
from tests.support.manual import blocks_in

AXOLOTL = "base_model: org/model\nlearning_rate: 2e-4\n"
CHATS = AXOLOTL + "datasets: [{path: org/chats, type: chat_template}]\n"
PAIRS = AXOLOTL + "datasets: [{path: org/pairs, type: chat_template.default}]\n"
FACTORY = "model_name_or_path: org/model\ndo_train: true\ndataset: org/rows\ndataset_dir: ONLINE\ntemplate: chatml\n"
TRL = "model_name_or_path: org/model\ndataset_name: org/rows\n"


@dataclasses.dataclass
class Converted:
    text: str
    stderr: str

    @property
    def flags(self):
        return yaml.load(self.text, yaml.BaseLoader)

    @property
    def todo(self):
        prefix = "warning: not converted: "
        return [line[len(prefix) :].partition(": ")[0] for line in self.stderr.splitlines() if line.startswith(prefix)]

    def job(self, cls=ClmJob):
        assert self.todo == []
        return cls.parse(["--config", "converted.yaml"], "finetune job")


@pytest.fixture
def convert(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)

    def run(config, *flags, name="old.yaml", status=0):
        path = tmp_path / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(textwrap.dedent(config).encode())
        assert cli.main(["convert", name, *flags]) == status
        text, stderr = capsys.readouterr()
        (tmp_path / "converted.yaml").write_text(text)
        return Converted(text, stderr)

    return run


def test_the_manuals_example_is_what_the_command_prints(convert):
    config, expected = blocks_in(ROOT / "docs/convert.md", "yaml")
    assert convert(config, "--num_gpus", "4", name="qlora.yml").text == expected


@pytest.mark.parametrize(("trainer", "cls"), [("sft", ClmJob), ("dpo", DpoJob), ("reward", RewardJob)])
def test_a_config_for_trl_gets_the_defaults_of_trl_itself(convert, trainer, cls):
    trl = pytest.importorskip("trl")
    config = {"sft": trl.SFTConfig, "dpo": trl.DPOConfig, "reward": trl.RewardConfig}[trainer](use_cpu=True)
    model = trl.ModelConfig()
    job = convert(TRL + "use_peft: true\nload_in_4bit: true", "--trainer", trainer).job(cls)
    for name in (
        *("learning_rate", "lr_scheduler_type", "per_device_train_batch_size", "num_train_epochs", "weight_decay"),
        *("max_grad_norm", "adam_beta2", "bf16", "seed", "logging_steps", "save_steps"),
    ):
        assert getattr(job.training, name) == getattr(config, name), name
    assert (job.training.warmup_ratio, job.data.max_length) == (config.get_warmup_steps(1000), config.max_length)
    for name in ("lora_r", "lora_alpha", "lora_dropout"):
        assert getattr(job.adapters, name) == getattr(model, name), name
    assert job.adapters.bnb_4bit_use_double_quant == model.use_bnb_nested_quant
    assert job.adapters.lora_target_modules == ("q_proj", "v_proj")
    if trainer == "sft":
        assert job.data.assistant_only_loss == config.assistant_only_loss


def test_llama_factorys_implied_values_are_written_out(convert):
    job = convert(FACTORY + "lora_rank: 32\noutput_dir: out\nval_size: 0.1\neval_strategy: steps").job()
    assert (job.adapters.use_peft, job.adapters.lora_r, job.adapters.lora_alpha) == (True, 32, 64)
    assert (job.data.max_length, job.data.validation_split_percentage) == (2048, 10)
    training = job.training
    assert (training.learning_rate, training.lr_scheduler_type, training.warmup_ratio) == (5e-5, "linear", 0)
    assert (training.gradient_checkpointing, training.bf16, training.eval_steps) == (True, False, 500)
    assert training.resume_from_checkpoint == "auto"


@pytest.mark.parametrize(("val_size", "caps"), [("0", (1000, None)), ("0.1", (900, 100)), ("50", (975, 25))])
def test_llama_factory_holds_rows_out_of_those_that_max_samples_keeps(convert, val_size, caps):
    config = FACTORY.replace("org/rows", "org/a,org/b") + f"max_samples: 1000\nval_size: {val_size}"
    data = convert(config).job().data
    assert (data.max_train_samples, data.max_eval_samples) == caps


@pytest.mark.parametrize(
    ("weight", "extra", "split"), [(0.5, "", "train[:50%]"), (2, "", None), (0.5, "rl: dpo", None)]
)
def test_axolotls_weight_only_leaves_out_supervised_rows(convert, weight, extra, split):
    converted = convert(f"{AXOLOTL}datasets: [{{path: org/a, type: chat_template, weight: {weight}}}]\n{extra}")
    assert (converted.flags.get("dataset_train_split"), converted.todo) == (split, [])


def test_freezing_only_the_towers_needs_no_flag(convert):
    assert (
        convert(CHATS + "freeze_mm_modules: true\nunfrozen_parameters: [^model.language_model.*, lm_head]").todo == []
    )


def test_axolotls_implied_values_are_written_out(convert):
    extra = "val_set_size: 0.05\nnum_epochs: 2\nevals_per_epoch: 4\ncosine_min_lr_ratio: 0.1\nhub_model_id: me/tuned"
    converted = convert(CHATS + extra)
    job = converted.job()
    assert (job.data.max_length, job.training.per_device_train_batch_size, job.training.min_lr) == (512, 1, 2e-5)
    assert (job.training.eval_steps, job.training.eval_on_start, job.training.save_strategy) == (0.125, True, "epoch")
    assert (converted.flags["push_to_hub"], converted.flags["hub_private_repo"]) == ("true", "true")
    assert convert(CHATS).job().training.num_train_epochs == 1


def test_packed_rows_become_examples_at_a_stated_length(convert):
    config = CHATS + "sample_packing: true\nsequence_len: 4096\nmicro_batch_size: 2\ngradient_accumulation_steps: 3\n"
    converted = convert(config)
    training = converted.job().training
    assert (training.per_device_train_batch_size, training.max_tokens_per_microbatch) == (16, 8192)
    assert "ASSUMES 512" in converted.text
    assert "finetune inspect clm" in converted.text
    measured = convert(config + "context_parallel_size: 2", "--example_length", "128", "--num_gpus", "8").job()
    assert measured.training.global_batch_size == (8 // 2) * 3 * 2 * 4096 // 128


def test_packed_plain_text_becomes_blocks_and_keeps_its_batch(convert):
    config = AXOLOTL + "datasets: [{path: a.jsonl, type: completion}]\nsample_packing: true\nmicro_batch_size: 2"
    job = convert(config).job()
    assert (job.data.group_texts, job.data.attend_across_documents) == (True, False)
    assert job.training.per_device_train_batch_size == 2
    assert convert(FACTORY + "stage: pt").job().data.attend_across_documents


@pytest.mark.parametrize(
    ("config", "weights", "beta", "gamma"),
    [
        (PAIRS + "rl: dpo\nrl_beta: 0.3\nrpo_alpha: 0.5", {"sigmoid": 1, "sft": 0.5}, 0.3, None),
        (PAIRS + "rl: orpo\norpo_alpha: 0.2", {"orpo": 1}, 0.2, None),
        (PAIRS + "rl: simpo\nsimpo_gamma: 1.5", {"simpo": 1, "sft": 1}, 0.1, 1.5),
        (FACTORY + "stage: dpo\npref_loss: simpo", {"simpo": 1}, 0.1, 0.5),
        (FACTORY + "stage: dpo\npref_ftx: 0.2\nsimpo_gamma: 1", {"sigmoid": 1, "sft": 0.2}, 0.1, None),
        (FACTORY + "stage: kto\npref_beta: 0.4", {"kto": 1}, 0.4, None),
        (TRL + "loss_type: simpo\ncpo_alpha: 0.0", {"simpo": 1}, 0.1, 0.5),
        (TRL + "desirable_weight: 2", {"kto": 1}, 0.1, None),
    ],
)
def test_a_preference_loss_keeps_its_terms(convert, config, weights, beta, gamma):
    preference = convert(config).job(DpoJob).preference
    assert (preference.weights, preference.resolved_beta, preference.simpo_gamma) == (weights, beta, gamma)


def test_a_trainer_that_only_the_path_names_is_reported_as_a_guess(convert):
    converted = convert(TRL + "beta: 0.05", name="recipes/orpo/full.yaml")
    assert converted.flags["loss_type"] == ["orpo"]
    assert "--trainer" in converted.stderr


def test_llama_factorys_reference_is_the_model_without_the_adapter(convert):
    job = convert(FACTORY + "stage: dpo\nadapter_name_or_path: saves/sft\nlora_rank: 4").job(DpoJob)
    assert (job.model.model_name_or_path, job.ref_model_name_or_path) == ("saves/sft", "org/model")


def test_the_handbooks_weights_are_shares_of_each_source(convert):
    config = """
        model_name_or_path: org/model
        dataset_mixture:
          datasets:
            - {id: org/a, split: train_sft, columns: [messages], weight: 0.25}
            - {id: org/b, config: small, columns: [messages], weight: 1.0}
    """
    first, second = convert(config, "--trainer", "sft").flags["datasets"]
    assert first == {"dataset_name": "org/a", "dataset_train_split": "train_sft[:25%]", "messages_column": "messages"}
    assert "weight" not in second


def test_the_handbooks_first_scripts_pack_and_train_on_every_token(convert):
    config = "model_name_or_path: org/model\ndataset_mixer: {org/a: 1.0}\nmax_seq_length: 2048\ndo_eval: true"
    job = convert(config).job()
    assert (job.training.per_device_train_batch_size, job.training.learning_rate) == (8 * 2048 // 512, 5e-5)
    assert (job.data.assistant_only_loss, job.data.dataset_validation_split) == (False, "test")


def test_registered_names_are_resolved_from_a_folder_above_the_config(convert, tmp_path):
    (tmp_path / "lf/data").mkdir(parents=True)
    registry = {
        "faq": {"file_name": "faq.json", "columns": {"prompt": "q", "response": "a"}},
        "chats": {"hf_hub_url": "org/chats", "formatting": "sharegpt", "subset": "en"},
    }
    (tmp_path / "lf/data/dataset_info.json").write_text(json.dumps(registry))
    config = "model_name_or_path: org/model\ndo_train: true\nstage: sft\ndataset: faq, chats,lost"
    converted = convert(config, name="lf/examples/sft.yaml")
    assert converted.flags["datasets"] == [
        {"train_file": [str(tmp_path / "lf/data/faq.json")], "prompt_column": "q", "completion_column": "a"},
        {"dataset_name": "org/chats", "dataset_config_name": "en", "messages_column": "conversations"},
        {"train_file": ["TODO-lost"]},
    ]
    assert converted.todo == ["dataset lost"]


@pytest.mark.parametrize(
    ("extra", "flag", "expected"),
    [
        (
            r"lora_target_modules: 'model.layers.[\d]+.(mlp|self_attn).(up|q)_proj'",
            "lora_target_modules",
            ["up_proj", "q_proj"],
        ),
        ("lora_target_linear: true\nlora_target_modules: [q_proj]", "lora_target_modules", ["all-linear"]),
        ("deepspeed: deepspeed_configs/zero3_bf16_cpuoffload_all.json", "deepspeed", "zero3_offload"),
        ("fsdp_config: {reshard_after_forward: false}", "deepspeed", "zero2"),
        ("fsdp: [full_shard]\nfsdp_config: {fsdp_offload_params: true}", "deepspeed", "zero3_offload"),
        ("fsdp: [full_shard]\ntensor_parallel_size: 2", "deepspeed", "zero2"),
        ("lr_scheduler: constant\nwarmup_steps: 10", "warmup_steps", None),
        ("batch_size: 8\nmicro_batch_size: 2", "gradient_accumulation_steps", "4"),
        ("val_set_size: 0.1\nevals_per_epoch: 0", "eval_steps", None),
        ("<<: {seed: 7, sequence_len: 99}\nseed: 8", "max_length", "99"),
        ("train_on_inputs: On", "train_on_prompt", "true"),
    ],
)
def test_axolotls_ways_of_saying_things(convert, extra, flag, expected):
    converted = convert(f"\ufeff{CHATS}adapter: lora\n{extra}\n".replace("\n", "\r\n"))
    assert (converted.flags.get(flag), converted.todo) == (expected, [])


@pytest.mark.parametrize(
    ("config", "todo"),
    [
        (CHATS + "relora: true\nmade_up: 3\noptimizer: muon", ["relora", "made_up", "optimizer"]),
        (CHATS + "adapter: lora\nlora_target_modules: '.*layers.(3|7).*q_proj'", ["lora_target_modules"]),
        (CHATS + "adapter: lora\nlora_target_modules: " + "(a|b)" * 150, ["lora_target_modules"]),
        (CHATS + "resume_from_checkpoint: out/checkpoint-5", ["resume_from_checkpoint"]),
        (CHATS + "unfrozen_parameters: [model.layers.3.*, lm_head]", ["unfrozen_parameters"]),
        (AXOLOTL + "datasets: [{path: a.jsonl, type: {system_prompt: Answer}}]", ["datasets[0].type"]),
        (CHATS + "weight_decay: much", ["`finetune clm` refuses this"]),
        (
            AXOLOTL + "datasets: [{path: a.jsonl, type: chat_template, train_on_eos: last}]",
            ["datasets[0].train_on_eos"],
        ),
        (AXOLOTL + "datasets: [{path: a.jsonl, type: alpaca, split: 'train[:5%]'}]", ["datasets[0].split"]),
        (FACTORY + "mask_history: true\nfreeze_vision_tower: false", ["mask_history", "freeze_vision_tower"]),
        (FACTORY + "stage: dpo\ndpo_label_smoothing: 0.1", ["dpo_label_smoothing"]),
        (TRL + "max_length: null", ["max_length"]),
    ],
)
def test_what_is_not_converted_is_marked_and_named(convert, config, todo):
    converted = convert(config)
    assert converted.todo == todo
    assert all(f"# - {key}: " in converted.text for key in todo)


def test_keys_with_no_effect_are_listed(convert):
    converted = convert(CHATS + "flash_attention: true\nwandb_watch:\nsample_packing: false\nlora_r: 8\nrelora: false")
    listed = converted.text.partition("# No effect here: ")[2].strip().split(", ")
    assert set(listed) == {"flash_attention", "wandb_watch", "sample_packing", "lora_r", "relora"}


def test_users_text_stays_text(convert):
    text = 'a"\nseed: 1\r\x1b[2J\u2028\x85 # \u202e: é😀'
    quoted = json.dumps(text, ensure_ascii=False).replace("\u2028", "\\u2028").replace("\x85", "\\x85")
    converted = convert(f"{CHATS}output_dir: {quoted}\nwandb_project: {quoted}\n{quoted}: 1\nplugins: [{quoted}]\n")
    assert converted.flags["output_dir"] == text
    assert "seed" not in converted.flags
    assert (converted.text + converted.stderr).replace("\n", "").isprintable()


@pytest.mark.parametrize(
    ("config", "status"),
    [
        (FACTORY + "hf_hub_token: S3CRET\nswanlab_api_key: S3CRET\nother_key: S3CRET", 0),
        (TRL + "hub_token: S3CRET\nenv: {KEY: S3CRET}\nmodel_init_kwargs: {token: S3CRET}", 0),
        (CHATS + "use_mlflow: true\nmlflow_tracking_uri: http://me:S3CRET@localhost/", 0),
        (AXOLOTL + "pretraining_dataset: https://localhost/a.jsonl?signature=S3CRET", 0),
        (TRL + "hub_token: 'S3CRET", 2),
    ],
)
def test_secrets_are_not_echoed(convert, config, status):
    converted = convert(config, status=status)
    assert "S3CRET" not in converted.text + converted.stderr


@pytest.mark.parametrize(
    ("config", "message"),
    [
        (PAIRS + "rl: grpo", "rl: grpo has no job here"),
        (FACTORY + "stage: ppo", "stage: ppo has no job here"),
        ("model_name_or_path: org/model\ntemplate: qwen", "only a config that trains"),
        ("distributed_type: FSDP", "not a training config"),
        ("model_name_or_path: org/model\ntrain_file: a.jsonl", "needs no converting"),
        (AXOLOTL, "old.yaml: datasets must be given"),
        (AXOLOTL + "datasets: [[a]]", "old.yaml: datasets must be a list of mappings"),
        (CHATS + "sample_packing: often", "old.yaml: sample_packing must be true or false"),
    ],
)
def test_a_config_that_cannot_be_converted_prints_nothing_but_the_cause(convert, config, message):
    converted = convert(config, status=2)
    assert converted.text == ""
    assert message in converted.stderr


@pytest.mark.parametrize("config", [CHATS, FACTORY + "stage: sft", TRL + "packing_strategy: bfd"])
def test_a_job_points_to_the_command(config, tmp_path, capsys):
    (path := tmp_path / "old.yaml").write_text(config)
    assert cli.main(["clm", "--config", str(path)]) == 2
    assert f"finetune convert {path}" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("config", "expected"),
    [
        (
            "base_model: model\ndatasets: [{path: rows.jsonl, type: alpaca}]",
            [
                "Below is an instruction that describes a task. Write a response that appropriately completes the "
                "request.\n\n### Instruction:\nAdd 1 and 2.\n\n### Response:\n[[3<|end|>]]",
                "Below is an instruction that describes a task, paired with an input that provides further context. "
                "Write a response that appropriately completes the request.\n\n### Instruction:\nAdd these.\n\n"
                "### Input:\n2, 2\n\n### Response:\n[[4<|end|>]]",
            ],
        ),
        (
            "model_name_or_path: model\ndo_train: true\ndataset: sums\ndataset_dir: .\ntemplate: default",
            [
                "Human: Add 1 and 2.<|end|>\nAssistant:[[3<|end|>]]",
                "Human: Add these.\n2, 2<|end|>\nAssistant:[[4<|end|>]]",
            ],
        ),
    ],
)
def test_a_named_prompt_format_is_what_is_trained_on(convert, tmp_path, capsys, config, expected):
    tiny.save_causal_lm(tmp_path / "model")
    (tmp_path / "rows.jsonl").write_text(
        '{"instruction": "Add 1 and 2.", "input": "", "output": "3"}\n'
        '{"instruction": "Add these.", "input": "2, 2", "output": "4"}\n'
    )
    (tmp_path / "dataset_info.json").write_text('{"sums": {"file_name": "rows.jsonl"}}')
    convert(config)
    assert cli.main(["inspect", "clm", "--config", "converted.yaml", "--cache_dir", "cache"]) == 0
    shown, log = capsys.readouterr()
    assert all(example in shown for example in expected), shown
    assert "no effect" not in log


def test_the_input_separator_is_saved_with_the_model_and_reaches_prompts_and_pairs(tmp_path):
    tokenizer = tiny.byte_tokenizer()
    keep_template(choose_template("alpaca", tokenizer), tokenizer, is_used=True, kwargs_flag=None)
    tokenizer.save_pretrained(tmp_path)
    saved = AutoTokenizer.from_pretrained(tmp_path)
    (path := tmp_path / "rows.jsonl").write_text(
        '{"instruction": "Add.", "input": "2, 2", "chosen": "4", "rejected": "5"}'
    )
    options = PairDataOptions(train_file=(str(path),))
    [prompt] = read_prompts(
        open_split(options, "train"), Prompter(saved, None, None, None), column=None, skip_bad_rows=False
    )
    assert saved.decode(prompt.ids).endswith("### Instruction:\nAdd.\n\n### Input:\n2, 2\n\n### Response:\n")
    pairs = load_pair_examples(
        options, saved, form="pairs", model_limit=None, cache_dir=str(tmp_path / "cache"), seed=0
    )
    assert list(next(pairs.train.table.value_chunks("ids"))[: len(prompt.ids)]) == prompt.ids

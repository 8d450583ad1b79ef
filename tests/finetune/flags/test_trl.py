"""Each flag of TRL's preference trainers is translated, or is refused by name."""

import dataclasses
import importlib

import pytest

import engines
from finetune.flags import parsing
from finetune.flags.argument_parser import all_options
from finetune.jobs.clm.flags import ClmJob
from finetune.jobs.dpo.flags import DpoJob

NAMED = "--model_name_or_path m --dataset_name d"


def parsed(words, job=DpoJob):
    return job.parse(f"{NAMED} {words}".split(), "finetune dpo")


@pytest.mark.filterwarnings("ignore:.*trl.experimental")
@pytest.mark.parametrize(
    "path",
    [
        *("trl.DPOConfig", "trl.KTOConfig", "trl.experimental.cpo.CPOConfig", "trl.experimental.orpo.ORPOConfig"),
        *("trl.ModelConfig", "trl.ScriptArguments", "trl.DatasetMixtureConfig"),
    ],
)
def test_every_argument_of_the_installed_trl_has_a_fate(path):
    pytest.importorskip("trl")
    module, _, name = path.rpartition(".")
    theirs = {field.name for field in dataclasses.fields(getattr(importlib.import_module(module), name)) if field.init}
    own = {name for field in all_options(DpoJob) for name in (field.name, *field.metadata["aliases"])}
    assert theirs - own - DpoJob.foreign_flags.names <= {"local_rank"}


@pytest.mark.parametrize(
    ("theirs", "ours"),
    [
        ("--dataset_config c --dataset_num_proc 2", "--dataset_config_name c --preprocessing_num_workers 2"),
        ("--precompute_ref_log_probs --padding_free True --no_remove_unused_columns --do_eval", ""),
        ("--truncation_mode keep_start --f_divergence_type reverse_kl --sync_ref_model False --do_train", ""),
        ("--loss_type simpo --cpo_alpha 0.0 --learning_rate 1e-6", "--loss_type simpo"),
    ],
)
def test_trls_spellings_mean_the_same(theirs, ours):
    assert parsed(theirs) == parsed(ours)


def test_one_error_names_every_flag_that_has_no_counterpart():
    flags = ["--sync_ref_model", "--truncation_mode keep_end", "--max_prompt_length 512", "--cpo_alpha 1"]
    flags += ["--lora_target_parameters a b", "--hub_always_push", "--do_train false"]
    with pytest.raises(engines.UsageError) as raised:
        parsed(" ".join(flags))
    named = [line.split()[0] for line in str(raised.value).splitlines() if "has no counterpart here: " in line]
    assert named == [flag.split()[0] for flag in flags]


def test_a_config_for_trl_is_told_what_differs(tmp_path):
    config = tmp_path / "dpo.yaml"
    config.write_text(
        "dataset_name: d\ndataset_test_split: test_prefs\neval_strategy: steps\nloss_type: [sigmoid, sft]\n"
        "gradient_checkpointing_kwargs:\n  use_reentrant: false\nwarmup_ratio: 0.1\nmax_prompt_length: null\n"
    )
    defaults, split, ignored = parsing.read(DpoJob, ["--config", str(config)], prog="finetune dpo").notes
    assert defaults.endswith("TRL's. To have those, add: --lr_scheduler_type linear --per_device_train_batch_size 8")
    assert "--dataset_validation_split test_prefs" in split
    assert "gradient_checkpointing_kwargs" in ignored
    assert not parsing.read(DpoJob, NAMED.split(), prog="finetune dpo").notes


def test_other_jobs_do_not_take_trls_flags():
    with pytest.raises(engines.UsageError, match="unknown flag --padding_free"):
        parsed("--padding_free", ClmJob)


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("--ref_model_name_or_path r --loss_type simpo sft", "--loss_type simpo sft uses none"),
        ("--ref_model_revision main", "--ref_model_revision needs --ref_model_name_or_path"),
    ],
)
def test_a_reference_flag_with_no_use_is_refused(words, message):
    with pytest.raises(engines.UsageError, match=message):
        parsed(words)

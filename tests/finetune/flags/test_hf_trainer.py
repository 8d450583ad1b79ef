"""Each flag of Hugging Face's Trainer is translated, or is refused by name."""

import dataclasses

import pytest
import transformers

import engines
from finetune.flags import hf_trainer
from finetune.flags.argument_parser import all_options
from finetune.jobs.classify.flags import ClassifyJob
from finetune.jobs.clm.flags import ClmJob


def parsed(words):
    return ClmJob.parse(f"--model_name_or_path m --train_file f {words}".split(), "finetune clm")


@pytest.mark.parametrize("job", [ClmJob, ClassifyJob])
def test_every_argument_of_the_installed_trainer_has_a_fate(job):
    own = {name for field in all_options(job) for name in (field.name, *field.metadata["aliases"])}
    theirs = {field.name for field in dataclasses.fields(transformers.TrainingArguments) if field.init}
    assert theirs - own - hf_trainer.TRAINER.names == {"local_rank"}


@pytest.mark.parametrize(
    ("theirs", "ours"),
    [
        ("--evaluation_strategy no --activation_checkpointing True", "--eval_strategy no --gradient_checkpointing"),
        ("--block_size=64 --per_gpu_train_batch_size 2", "--max_length 64 --per_device_train_batch_size 2"),
        ("--adafactor --optim adamw_torch", "--optim adafactor"),
        ("--optim adamw_bnb_8bit --warmup_steps 0.1", "--optim adamw_8bit --warmup_ratio 0.1"),
        ("--save_strategy best", "--save_strategy no --metric_for_best_model loss"),
        ("--do_train --do_eval", "--validation_split_percentage 5"),
        ("--do_eval --validation_file v", "--do_train false --validation_file v"),
        ("--push_to_hub False --no_use_fast_tokenizer --label_smoothing_factor 0.0 --data_seed 42 --fsdp=", ""),
        ("--torch_compile True --torch_compile_mode max-autotune --use_liger_kernel True", "--torch_compile"),
        ("--use_mps_device False --past_index -1 --label_names a b", ""),
    ],
)
def test_other_spellings_mean_the_same(theirs, ours):
    assert parsed(theirs) == parsed(ours)


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("--group_by_length --seed 1 -learning_rate 1e-3", "unknown flag -learning_rate. Did you mean"),
        ("--do_eval --output_dir my run", "'run' belongs to no flag"),
        ("--do_eval maybe", "--do_eval must be true or false"),
    ],
)
def test_a_trainers_flag_does_not_swallow_a_mistake(words, message):
    with pytest.raises(engines.UsageError, match=message):
        parsed(words)


def test_one_error_names_every_flag_that_has_no_counterpart():
    with pytest.raises(engines.UsageError) as raised:
        parsed("--hub_always_push --fsdp full_shard auto_wrap --group_by_length --data_seed 0 --no_keep_linebreaks")
    named = [line.split()[0] for line in str(raised.value).splitlines() if "has no counterpart here: " in line]
    assert named == ["--hub_always_push", "--fsdp", "--data_seed", "--no_keep_linebreaks"]

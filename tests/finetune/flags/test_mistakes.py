"""One error lists every wrong flag and key, and suggests only what is likely."""

import subprocess
import sys

import pytest

import engines
from finetune import cli
from finetune.flags import suggestions
from finetune.flags.argument_parser import all_options
from finetune.jobs.clm.flags import ClmJob

KNOWN = [field.name for field in all_options(ClmJob)]


def error_of(*words):
    with pytest.raises(engines.UsageError) as raised:
        ClmJob.parse(list(map(str, words)), "finetune clm")
    return str(raised.value)


@pytest.mark.parametrize(
    ("typed", "meant"),
    [
        ("base_model", "model_name_or_path"),
        ("--model", "model_name_or_path"),
        ("--lr", "learning_rate"),
        ("--epochs", "num_train_epochs"),
        ("--epohcs", "num_train_epochs"),
        ("--batch-size", "global_batch_size per_device_train_batch_size"),
        ("micro_batch_size", "per_device_train_batch_size"),
        ("cutoff_len", "max_length"),
        ("learningRate", "learning_rate"),
        ("--max_step", "max_steps"),
        ("--warm_up_steps", "warmup_steps"),
        ("--eval_stratgy", "eval_strategy"),
        ("--output", "output_dir"),
        *(
            (typed, "")
            for typed in ("--bos_token", "min_length", "model_type_x", "strict", "--save", "wandb_watch", "-")
        ),
    ],
)
def test_a_suggestion_is_what_was_meant_or_there_is_none(typed, meant):
    assert suggestions.likely_meant(typed, KNOWN) == meant.split()


def test_one_error_lists_all_kinds_of_mistakes(tmp_path):
    config = tmp_path / "run.yaml"
    config.write_text("lora_rank: 8\nfsdp: full_shard\nseed: one\ndatasets: [{file: a, wieght: 1}, {file: b, x: 1}]")
    flags = "--lr 1e-4 --offset -1 --beta=0.1 --optim lion --output_dir my run --num_gpus 2 --lr 2"
    assert error_of("--config", config, *flags.split()).replace(str(config), "FILE").splitlines() == [
        "there are 11 problems with the flags:",
        "  unknown flag --lr. Did you mean --learning_rate?",
        "  unknown flag --offset.",
        "  unknown flag --beta. It is a flag of `finetune dpo`.",
        "  'run' belongs to no flag.",
        "  unknown flag --num_gpus. It is an option of the launcher, and goes before the job's name.",
        "  FILE: unknown setting 'lora_rank'. Did you mean lora_r?",
        "  fsdp in FILE has no counterpart here: shard the model with --deepspeed zero3. Leave it out.",
        "  seed in FILE must be a whole number, not 'one'.",
        "  entry 1 of datasets in FILE: unknown setting 'wieght'. Did you mean weight?",
        "  entry 2 of datasets in FILE: unknown setting 'x'.",
        "  --optim must be one of adamw, adamw_8bit, paged_adamw_8bit, paged_adamw_32bit, adafactor, sgd, not 'lion'.",
        "See `finetune clm --help`.",
    ]


def test_numbers_out_of_range_are_listed_with_the_rest():
    entry = '{"file": "a", "max_train_samples": "x", "wieght": 1}'
    flags = "--learning_rate -1 --lora_r 0 --warmup_ratio nan --report_to comet --datasets"
    lines = error_of(*flags.split(), entry).splitlines()
    assert lines[0] == "there are 6 problems with the flags:"
    assert lines[1:3] == ["  --learning_rate must be at least 0, not -1.0.", "  --lora_r must be at least 1, not 0."]


def test_the_list_has_a_limit():
    lines = error_of(*(f"--key{number}" for number in range(1000))).splitlines()
    assert (len(lines), lines[-2]) == (103, "  And 900 more.")


@pytest.mark.parametrize("command", cli.COMMANDS)
def test_every_command_names_all_unknown_flags(command, capsys):
    job = ["clm"] if command in ("inspect", "prepare") else []
    assert cli.main([command, *job, "--first", "1", "--second"]) == 2
    assert "unknown flag --first.\n  unknown flag --second." in capsys.readouterr().err


def test_plan_reports_the_mistakes_of_the_job_that_the_flags_suit(capsys):
    assert cli.main(["plan", "model", "--beta", "0.1", "--gpus", "8"]) == 2
    assert capsys.readouterr().err.strip() == "error: unknown flag --gpus. Did you mean --devices?"


def test_the_advice_does_not_wait_for_torch():
    script = "import sys; from finetune import cli; cli.main(['clm', '--beta', '1']); assert 'torch' not in sys.modules"
    subprocess.run([sys.executable, "-c", script], check=True, timeout=60)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--eval_steps 2.5", "whole number of steps, or a fraction of the run below 1"),
        ("--logging_steps 0", "must be above 0"),
        ("--lr_scheduler_type cosine_with_min_lr", "needs its minimum"),
        ("--lr_scheduler_type warmup_stable_decay", "needs the length of its decay"),
        ('--lr_scheduler_kwargs {"min_lr":1e-6}', "an argument of --lr_scheduler_type cosine_with_min_lr"),
        ('--lr_scheduler_kwargs {"num_cycles":"x"}', "must be a number above 0"),
        ("--lr_scheduler_kwargs num_cycles=2", "must be a JSON object"),
        ('--lr_scheduler_type polynomial --min_lr 1e-6 --lr_scheduler_kwargs {"lr_end":0}', "Leave one out"),
    ],
)
def test_a_wrong_interval_or_schedule_is_explained(flags, message):
    assert message in error_of(*flags.split())


def test_a_config_file_gives_fractions_and_a_schedules_arguments(tmp_path):
    (config := tmp_path / "run.yaml").write_text(
        "save_steps: 0.1\neval_steps: 500.0\nneftune_noise_alpha: None\npad_token: <PAD_TOKEN>\nreport_to: all\n"
        "lr_scheduler_type: cosine_with_min_lr\nlr_scheduler_kwargs:\n  min_lr: 1.0e-06\n"
    )
    job = ClmJob.parse(["--config", str(config)], "finetune clm")
    assert (job.training.save_steps, repr(job.training.eval_steps), job.model.pad_token) == (0.1, "500", None)
    assert job.training.lr_scheduler_kwargs == {"min_lr": 1e-6}

"""What `finetune plan` recommends, and what it refuses."""

import pytest
import transformers

from finetune import cli
from tests.support import tiny
from tests.support.classifiers import save_base
from tests.support.images import save_model


@pytest.mark.parametrize(
    ("save", "job"), [(tiny.save_causal_lm, "clm"), (save_base, "classify"), (save_model, "vision")]
)
def test_only_the_model_has_to_be_named(save, job, tmp_path, capsys):
    assert cli.main(["plan", str(save(tmp_path / "model"))]) == 0
    output = capsys.readouterr().out
    assert f"finetune {job} --model_name_or_path" in output
    assert "rule of thumb" not in output


def test_adapters_that_fit_no_layer_and_generation_are_left_out_of_the_plan(tmp_path, capsys):
    flags = "--use_peft false --lora_target_modules absent --predict_with_generate"
    assert cli.main(["plan", str(tiny.save_causal_lm(tmp_path)), *flags.split()]) == 0
    output = capsys.readouterr().out
    assert "LoRA, rank" not in output
    assert "--predict_with_generate is not counted" in output


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--device_memory lots", "--device_memory must be a size"),
        ("--devices 9 --device_memory 80GB", "do not divide evenly among 2 machines"),
        ("--device_memroy 80GB", "Did you mean --device_memory?"),
        ("--max_length 5000", "more than the model's 4096 positions"),
        ("--pipeline_parallel_size 2", "does not cover pipeline parallelism"),
        ("--sequence_parallel_size 2", "needs 2 devices, or a multiple of that"),
        ("--disk_space 0", "--disk_space must be a size"),
    ],
)
def test_a_mistake_exits_2(flags, message, tmp_path, capsys):
    transformers.LlamaConfig(max_position_embeddings=4096).save_pretrained(tmp_path)
    assert cli.main(["plan", str(tmp_path), *flags.split()]) == 2
    assert message in capsys.readouterr().err


def test_an_encoder_decoder_is_not_planned_with_the_sequence_parallelism_that_its_run_refuses(tmp_path, capsys):
    transformers.T5Config(num_layers=1).save_pretrained(tmp_path)
    assert cli.main(["plan", str(tmp_path), "--devices", "2", "--sequence_parallel_size", "2"]) == 2
    assert "only for the clm and dpo jobs" in capsys.readouterr().err

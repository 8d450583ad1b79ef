"""What `finetune vision` chooses for a GPU, run on a CPU that is taken for one."""

import json
import os

import pytest
import torch
from torch import nn

from finetune import cli
from finetune.jobs.vision import setup
from tests.support import images
from tests.support.images import PLAIN, plain_training
from tests.support.ranks import on_ranks
from tests.support.reference import assert_same_curve, assert_same_weights
from tests.support.runs import history


def as_on_a_gpu(folder, flags):
    """Gives the settings of the run, and whether each convolution's input was channels-last."""
    setup._has_gpu = lambda ranks: True
    os.sched_getaffinity = lambda _: set(range(4))
    formats = set()

    def note(module, inputs, output):
        if isinstance(module, nn.Conv2d) and not output.is_meta:
            formats.add(inputs[0].is_contiguous(memory_format=torch.channels_last))

    nn.modules.module.register_module_forward_hook(note)
    flags |= {"model_name_or_path": folder / "base", "data_dir": folder / "pictures", "output_dir": folder / "run"}
    assert cli.main(["vision", *(str(word) for name, value in flags.items() for word in (f"--{name}", value))]) == 0
    return json.loads((folder / "run/run.json").read_text())["settings"], formats


@pytest.mark.parametrize(
    ("ranks", "flags", "workers"), [(2, {"deepspeed": "zero2"}, 1), (1, {"dataloader_num_workers": 0}, 0)]
)
def test_workers_and_channels_last_give_plain_pytorchs_result(ranks, flags, workers, tmp_path):
    model = images.load_model(images.save_model(tmp_path / "base", "resnet", classes="abc"))
    examples = images.save_class_folders(tmp_path / "pictures")
    # On a CPU, TF32 is plain fp32.
    flags = PLAIN | {"bf16": False, "tf32": True, "freeze_batch_norm": True} | flags
    settings, formats = on_ranks(ranks, as_on_a_gpu, tmp_path, flags)[0]
    assert (settings["dataloader_num_workers"], formats) == (workers, {True})
    assert_same_curve(history(tmp_path / "run"), plain_training(model, examples))
    assert_same_weights(images.load_model(tmp_path / "run").state_dict(), model.state_dict())

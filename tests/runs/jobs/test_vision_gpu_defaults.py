"""What `finetune vision` chooses for a GPU, run on a CPU that is taken for one."""

import json
import os
import shutil
from types import SimpleNamespace

import pytest
import torch
from torch import nn

import engines
from engines.distributed.world import one_device
from finetune import cli
from finetune.inputs.images.workers import default_workers
from finetune.jobs.vision import setup as vision_setup
from finetune.modeling import channels_last
from tests.runs.jobs.test_vision import PLAIN, plain_training
from tests.support import images as tiny
from tests.support.ranks import on_ranks
from tests.support.reference import assert_same_curve, assert_same_weights
from tests.support.runs import history

IMAGE_BYTES = 4 * 3 * 224 * 224


def as_on_a_gpu(folder, flags):
    """Gives the settings of the run, and whether each convolution's input was channels-last."""
    vision_setup._has_gpu = lambda ranks: True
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
    model = tiny.load_model(tiny.save_model(tmp_path / "base", "resnet", classes="abc"))
    pictures = tiny.save_class_folders(tmp_path / "pictures")
    # On a CPU, TF32 is plain fp32.
    flags = PLAIN | {"bf16": False, "tf32": True, "freeze_batch_norm": True} | flags
    settings, formats = on_ranks(ranks, as_on_a_gpu, tmp_path, flags)[0]
    assert (settings["dataloader_num_workers"], formats) == (workers, {True})
    assert_same_curve(history(tmp_path / "run"), plain_training(model, pictures))
    assert_same_weights(tiny.load_model(tmp_path / "run").state_dict(), model.state_dict())


class Flattening(nn.Module):
    def __init__(self, flatten):
        super().__init__()
        self.convolution, self.head, self.flatten = nn.Conv2d(3, 4, 3), nn.Linear(16, 2), flatten

    def forward(self, images):
        return self.head(self.flatten(self.convolution(images), (len(images), -1)))


def test_a_model_that_cannot_take_channels_last_fails_the_trial():
    assert channels_last.reason_against(Flattening(torch.Tensor.reshape), (3, 4, 4)) is None
    assert "view" in channels_last.reason_against(Flattening(torch.Tensor.view), (3, 4, 4))


@pytest.mark.parametrize(
    ("cores", "megabytes", "workers"), [(64, 16_000, 8), (4, 16_000, 3), (1, 16_000, 0), (64, 500, 2), (64, 64, 0)]
)
def test_workers_keep_to_the_spare_cores_and_to_shared_memory(cores, megabytes, workers, monkeypatch, caplog):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(range(cores)))
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=megabytes * 10**6))
    assert default_workers(engines.Settings(), one_device(), IMAGE_BYTES) == workers
    assert ("--shm-size" in caplog.text) == (megabytes < 1000)

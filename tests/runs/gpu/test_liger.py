"""As much of Liger's kernels as can be checked without a GPU."""

import os
import subprocess
import sys
from importlib.metadata import version

import pytest
from packaging.version import Version


def without_a_gpu(mode, folder):
    command = [sys.executable, "-m", "tests.runs.gpu.liger_without_a_gpu", mode]
    variables = os.environ | {"TRITON_CACHE_DIR": str(folder), "CUDA_VISIBLE_DEVICES": ""}
    done = subprocess.run(command, capture_output=True, text=True, env=variables, timeout=300)
    assert done.returncode == 0, done.stderr
    return done.stdout.split()


@pytest.mark.skipif(Version(version("triton")) < Version("3.8"), reason="its interpreter cannot run the loss")
def test_ligers_loss_and_rope_match_torch_in_tritons_interpreter(tmp_path):
    assert without_a_gpu("interpret", tmp_path) == []


def test_every_launch_of_a_liger_kernel_compiles_for_an_h100(tmp_path):
    names = without_a_gpu("compile", tmp_path)
    counts = [sum(kind in name for name in names) for kind in ("rms_norm", "swiglu", "rope", "cross_entropy")]
    assert counts == [2, 2, 2, 1]

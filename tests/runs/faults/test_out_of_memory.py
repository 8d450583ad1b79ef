"""Running out of memory ends with what to change."""

import resource
import time

import psutil
import pytest
import torch

import engines
from engines.system import memory
from finetune import cli
from tests.support import tiny
from tests.support.clm_job import flags_for
from tests.support.ranks import Ranks
from tests.support.runs import status, train_here


def with_little_memory(argv):
    limit = psutil.Process().memory_info().vms + 2**31
    resource.setrlimit(resource.RLIMIT_AS, (limit, limit))
    return cli.main(argv)


@pytest.mark.parametrize("ranks", [1, 2])
def test_a_job_whose_allocation_fails_says_what_to_change(ranks, tmp_path):
    flags = flags_for(tmp_path)
    # The logits of one micro-batch alone are over the limit.
    tiny.save_causal_lm(tmp_path / "base", vocab_size=2_000_000, hidden_size=8, tie_word_embeddings=True)
    more = ["--fused_loss", "false", "--gradient_checkpointing", "--global_batch_size", 2 * ranks, "--max_steps", 1]
    argv = list(map(str, ["clm", *flags, *more, "--output_dir", tmp_path / "run"]))
    with Ranks(ranks, with_little_memory, argv) as running:
        assert running.outcomes() == [1] * ranks
        output = running.output(0)
    assert "error: out of memory" in output
    assert "Traceback" not in output
    assert "--max_tokens_per_microbatch 512" in output
    assert "--gradient_checkpointing" not in output
    assert ("--deepspeed zero3" in output) == (ranks == 2)
    assert status(tmp_path / "run") == "failed"


def test_a_python_caller_gets_torchs_own_error_with_the_advice(tmp_path):
    def greedy(outputs, labels, model):
        return torch.empty(2**50).sum()

    with pytest.raises(RuntimeError, match="can't allocate memory") as raised:
        train_here(tmp_path, extras={"loss_fn": greedy})
    assert not isinstance(raised.value, engines.TrainingFailed)
    assert "--gradient_checkpointing" in raised.value.__notes__[0]


def test_a_container_that_is_nearly_full_gets_the_advice_before_the_kill(tmp_path, monkeypatch, caplog):
    group = tmp_path / "cgroup"
    group.mkdir()
    (tmp_path / "membership").write_text("0::/job/step\n")
    (group / "memory.max").write_text("4000000000\n")
    (group / "memory.current").write_text("4000000000\n")
    (group / "memory.stat").write_text("active_file 1000000000\ninactive_file 500000000\n")
    monkeypatch.setattr(memory, "_CGROUPS", group)
    monkeypatch.setattr(memory, "_MEMBERSHIP", tmp_path / "membership")
    assert memory.memory_info(torch.device("cpu")) == (4e9, 1.5e9)

    class Fill(engines.Callback):
        def on_step(self, record, model):
            (group / "memory.stat").write_text("active_file 0\ninactive_file 100000000\n")
            deadline = time.monotonic() + 30
            while "If the run is killed now" not in caplog.text and time.monotonic() < deadline:
                time.sleep(0.05)

    train_here(tmp_path / "run", extras={"callbacks": [Fill()]}, max_steps=2)
    assert caplog.text.count("Only 0.1 of this machine's 4.0 GB") == 1

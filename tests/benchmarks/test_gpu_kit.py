"""The GPU kit: its rehearsal on a CPU, and its promise to lose no result."""

import gzip
import json
import os
import signal
import subprocess
import sys
import time
import zipfile
from pathlib import Path

import psutil
import pytest
import torch
import transformers

from benchmarks.gpu import pack
from benchmarks.gpu.folder import ROOT, KitFolder
from benchmarks.gpu.meter import summarise
from benchmarks.gpu.results import Results
from benchmarks.gpu.runner import KitCase, Runner
from benchmarks.gpu.table import print_report
from benchmarks.gpu.workload import Workload
from engines import UsageError
from tests.support import tiny
from tests.support.classifiers import save_base
from tests.support.ranks import on_ranks

H100 = "NVIDIA H100 80GB HBM3"
# On a CPU these run the same code as another case of their test.
REPEATS = (
    "check/every_layout_on_a_gpu_matches_plain_pytorch_on_the_cpu[fp32]",
    *(f"check/attention_over_a_pack_matches_fp32_forward_and_backward[{size}]" for size in (96, 128, 256)),
    "check/a_run_that_a_signal_stops_resumes_on_the_same_curve[ddp]",
    "check/qlora_follows_plain_peft_on_the_cpu[8]",
    *(f"check/the_vision_job_follows_plain_pytorch[{case}]" for case in ("resnet-fp32", "vit-bf16")),
    *(f"ranks/two_ranks_on_one_gpu_match_plain_pytorch[{layout}]" for layout in ("ddp", "zero3", "shards", "stages")),
    "speed/1.5B-full/ours-plan",
    "speed/8B-qlora/ours-plan",
)


def write_wheel(folder, name, files):
    info = f"{name}-1.0.dist-info"
    files = files | {f"{info}/METADATA": f"Metadata-Version: 2.1\nName: {name}\nVersion: 1.0\nRequires-Dist: absent\n"}
    files |= {f"{info}/WHEEL": "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n"}
    files |= {f"{info}/RECORD": "".join(f"{path},,\n" for path in (*files, f"{info}/RECORD"))}
    folder.mkdir(exist_ok=True)
    with zipfile.ZipFile(folder / f"{name}-1.0-py3-none-any.whl", "w") as wheel:
        for path, text in files.items():
            wheel.writestr(path, text)
    return Path(wheel.filename)


@pytest.fixture
def kit(tmp_path):
    """With stand-ins for all that `pack` downloads. Its one wheel is a stale and broken copy of the project."""
    kit = KitFolder(tmp_path / "kit")
    kit.mrpc.mkdir(parents=True)
    kit.manifest.write_text(json.dumps({"python": "{}.{}".format(*sys.version_info)}))
    write_wheel(kit.wheels, "stale", {"engines/__init__.py": "raise ImportError('the packed wheel won')"})
    tiny.byte_tokenizer().save_pretrained(kit.tokenizer)
    save_base(kit.bert)
    rows = [{"instruction": f"Count to {n}.", "context": "", "response": str([*range(n)])} for n in range(9)]
    kit.dolly.write_text(json.dumps(rows))
    pairs = "".join(f"{n % 2}\t{n}\t{n}\t{'so ' * n}good\tnot bad\n" for n in range(8))
    for name in ("train.tsv", "dev.tsv"):
        (kit.mrpc / name).write_text(f"Quality\t#1 ID\t#2 ID\t#1 String\t#2 String\n{pairs}")
    return kit


def run_kit(kit, out, *words):
    command = ["bash", ROOT / "benchmarks/gpu/run.sh", kit.path, out, *words]
    variables = os.environ | {"PYTHON": sys.executable}
    ended = subprocess.run(command, env=variables, cwd=kit.path, capture_output=True, text=True)
    print(ended.stdout, ended.stderr)
    return ended


@pytest.mark.timeout(900)
def test_every_part_passes_its_rehearsal_and_goes_on_from_earlier_results(kit, tmp_path):
    """This also runs the bodies of all the `gpu` tests, in fp16 and bf16 too."""
    earlier = Results(kit.path / "results.jsonl")
    earlier.append("speed/8B-lora/trl", status="passed", seconds=-1)
    for name in REPEATS:
        earlier.append(name, status="passed")
    earlier.append("faults/batch-shapes", status="failed", reason="fixed since")
    parts = ["faults", "speed/1.5B-full", "speed/1.5B-dpo-full", "speed/8B-qlora", "speed/8B-lora/trl", "long"]
    parts.append("check,ranks")
    ended = run_kit(kit, tmp_path / "out", "--tiny", "--seconds", "840", *parts)
    assert ended.returncode == 0, (tmp_path / "out/log.txt").read_text()[-20_000:]

    records = Results(tmp_path / "out/results.jsonl").latest()
    assert records["speed/8B-lora/trl"]["seconds"] == -1
    assert ended.stdout.partition("\n# On")[0].strip().endswith("faults/batch-shapes")
    assert {record["reason"] for record in records.values() if record["status"] != "passed"} == {"needs two GPUs"}
    assert records["machine"]["unmet"] == ["stale asks for absent, and finds none"]
    assert records["machine"]["import_failures"] == []
    for name in ("1.5B-full/ours", "1.5B-full/zero2", "1.5B-full/compile", "1.5B-dpo-full/ours", "8B-qlora/ours"):
        ours, theirs = records[f"speed/{name}"], records[f"speed/{name.partition('/')[0]}/trl"]
        assert ours["losses"] == pytest.approx(theirs["losses"], rel=1e-3)
        assert min(ours["kernels"], theirs["kernels"]) > 0
    ours, theirs = (records[f"speed/1.5B-dpo-full/{setup}"]["first_chosen_logps"] for setup in ("ours", "trl"))
    assert ours == pytest.approx(theirs, rel=1e-3)
    assert records["speed/1.5B-full/zero2-plan"]["planned_bytes"] > 0
    table = (tmp_path / "out/table.md").read_text()
    assert ended.stdout.strip().endswith(table.strip())
    assert all(words in table for words in ("- ranks: 5 passed", "- faults: 3 passed", "| 8B-qlora/trl, micro-batch"))
    assert "- long/full: the 8B at 64 tokens, in full on two ranks of one card, takes" in table
    assert b"traceEvents" in gzip.decompress((tmp_path / "out/trace.json.gz").read_bytes())


def test_a_wrong_part_or_python_is_refused_before_any_work(kit, tmp_path):
    ended = run_kit(kit, tmp_path / "out", "sped")
    assert (ended.returncode, "The parts are check, ranks, faults, speed" in ended.stderr) == (2, True)
    kit.manifest.write_text('{"python": "3.4"}')
    ended = run_kit(kit, tmp_path / "out")
    assert (ended.returncode, "is packed for Python 3.4" in ended.stderr) == (2, True)


def test_a_crash_a_hang_and_the_clock_each_cost_only_their_own_case(tmp_path):
    def crashes(note):
        note(found=1)
        os.kill(os.getpid(), signal.SIGKILL)

    def hangs(note):
        note(child=subprocess.Popen(["sleep", "600"]).pid)
        time.sleep(600)

    def outlasts_the_call(note):
        note(found=2)
        os.kill(os.getppid(), signal.SIGUSR1)
        time.sleep(600)

    results = Results(tmp_path / "results.jsonl")
    results.path.write_text('{"case": "torn", "sta')
    runner = Runner(results, tmp_path / "log.txt", deadline=time.time() + 300)
    before = signal.signal(signal.SIGUSR1, runner.stop)
    cases = [
        KitCase("crashes", crashes, 0),
        KitCase("hangs", hangs, 0, timeout=4),
        KitCase("raises", lambda note: 1 / 0, 0),
    ]
    cases += [KitCase("too long", print, 400), KitCase("passes", print, 0), KitCase("outlasts", outlasts_the_call, 0)]
    runner.run([*cases, KitCase("too late", print, 0)])
    signal.signal(signal.SIGUSR1, before)

    records = results.latest()
    failed = dict.fromkeys(("crashes", "hangs", "raises"), "failed")
    assert {name: each["status"] for name, each in records.items()} == failed | {
        "passes": "passed",
        "outlasts": "stopped",
    }
    assert (records["crashes"]["found"], records["outlasts"]["found"]) == (1, 2)
    assert "SIGKILL" in records["crashes"]["reason"]
    assert "timed out" in records["hangs"]["reason"]
    assert "ZeroDivisionError at test_gpu_kit.py" in records["raises"]["reason"]
    assert "in hangs" in runner.log.read_text()
    child = records["hangs"]["child"]
    assert not psutil.pid_exists(child) or psutil.Process(child).status() == psutil.STATUS_ZOMBIE


def timed(tokens_per_second, card=H100, **more):
    metrics = {"tokens_per_second": tokens_per_second, "flops_per_token": 9.89e9, "peak_bytes": 30e9, "losses": [12, 9]}
    return {"status": "passed", "card": card, "startup_seconds": 5, "median_step_seconds": 1, **metrics, **more}


def test_the_table_judges_the_targets_and_compares_only_within_one_card(capsys):
    profile = {"kernels": 5000, "waits": 2, "kernel_seconds": 0.9, "slowest_kernels": [["void flash::bwd<8>(x)", 1, 1]]}
    records = {
        "speed/1.5B-full/ours": timed(42_000, log=["Using Liger's RoPE."], **profile),
        "speed/1.5B-full/ours-plan": {"status": "passed", "card": H100, "planned_bytes": 32e9},
        "speed/1.5B-full/trl": timed(30_000, micro_batch_size=8),
        "speed/1.5B-full/zero2": timed(33_000, losses=[13, 9]),
        "speed/1.5B-full/compile": timed(50_000, card="NVIDIA H200"),
        "speed/8B-lora/ours": {"status": "failed", "card": H100, "reason": "its process was killed by SIGSEGV"},
    }
    print_report(records, [*records, "speed/8B-lora/trl"])
    table = capsys.readouterr().out
    assert f"ours, {H100} | 42,000 | 1.40 | 42.0% | 30.0 (32.0) | 5,000 | 2 | 90% | 5 | 12.000 to 9.000 | A |" in table
    assert "- A: Liger's RoPE; attention ran as flash::bwd\n" in table
    assert "with Liger: 1.5B-full/ours 1.40 met; 1.5B-full/zero2 1.10 MISSED\n" in table
    assert "ours 42.0% met; zero2 33.0% MISSED; compile 50.0% met" in table
    assert "WARNING: speed/1.5B-full/zero2 and TRL differ" in table
    assert "speed: 5 passed, 1 failed, 1 not done" in table
    assert "FAILED speed/8B-lora/ours: its process was killed by SIGSEGV" in table


def test_the_table_compares_dpo_by_its_log_probabilities_and_gives_it_no_mfu(capsys):
    records = {
        f"speed/1.5B-dpo-full/{setup}": timed(speed, first_chosen_logps=logps)
        for setup, speed, logps in (("ours", 40_000, -2000), ("trl", 20_000, -2100))
    }
    for record in records.values():
        del record["flops_per_token"]
    print_report(records, list(records))
    table = capsys.readouterr().out
    assert "| 1.5B-dpo-full/ours | 40,000 | 2.00 | - |" in table
    assert "WARNING: speed/1.5B-dpo-full/ours and TRL differ" in table


def test_the_profilers_own_wait_is_not_counted():
    calls = ["cudaLaunchKernel", "cudaDeviceSynchronize", "cudaStreamSynchronize", "cudaDeviceSynchronize"]
    events = [{"cat": "cuda_runtime", "name": name, "ts": n} for n, name in enumerate(calls)][::-1]
    events += [{"cat": "kernel", "name": name, "dur": 5e5} for name in "abb"] + [{"ph": "M", "name": "process_name"}]
    slowest = [["b", 2, 1.0], ["a", 1, 0.5]]
    assert summarise(events, "kernel") == {"kernels": 3, "waits": 2, "kernel_seconds": 1.5, "slowest_kernels": slowest}


@pytest.mark.parametrize(("size", "billions"), [("0.5B", 0.49), ("1.5B", 1.54), ("3B", 3.09), ("8B", 8.03)])
def test_the_models_have_the_published_numbers_of_parameters(size, billions, tmp_path):
    with torch.device("meta"):
        model = transformers.AutoModelForCausalLM.from_config(Workload(None, tmp_path, tiny=False).config(size))
    assert round(model.num_parameters() / 1e9, 2) == billions


def test_bitsandbytes_keeps_only_the_libraries_for_the_cpu_and_one_cuda(tmp_path):
    names = [f"bitsandbytes/libbitsandbytes_{kind}.so" for kind in ("cpu", "cuda130", "cuda128", "rocm72")]
    wheel = write_wheel(tmp_path, "bitsandbytes", dict.fromkeys(names, "code"))
    with pytest.raises(UsageError, match=r"Choose from 12\.8, 13\.0"):
        pack.keep_one_cuda_library(wheel, "12.1")
    pack.keep_one_cuda_library(wheel, "13.0")
    with zipfile.ZipFile(wheel) as slim:
        assert [name for name in slim.namelist() if name.endswith(".so")] == names[:2]
        assert slim.read("bitsandbytes-1.0.dist-info/RECORD").decode().replace(",", "").split() == slim.namelist()


def test_a_kit_over_60_mb_is_refused(tmp_path):
    with (tmp_path / "large.whl").open("wb") as file:
        file.truncate(60_000_001)
    with pytest.raises(UsageError, match=r"large\.whl \(60\.0 MB\)"):
        pack.checked_size(tmp_path)


def test_packing_leaves_a_folder_that_is_not_a_kit_alone(tmp_path):
    for name in ("dolly/train_3.json", "glue/MRPC/train.tsv", "glue/MRPC/dev.tsv"):
        (tmp_path / "data" / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / "data" / name).touch()
    with pytest.raises(UsageError, match="neither empty nor a kit"):
        pack.pack(KitFolder(tmp_path), tmp_path / "data", "3.12", "13.0")
    assert (tmp_path / "data/dolly/train_3.json").exists()


def test_only_a_gpu_rank_sees_the_gpus_and_it_fails_if_it_uses_none(monkeypatch):
    assert os.environ["CUDA_VISIBLE_DEVICES"] == ""
    monkeypatch.setenv("FINETUNE_TEST_HIDDEN_GPUS", "7")
    with pytest.raises(AssertionError, match="put nothing on the GPU, and gave '7'"):
        on_ranks(1, os.getenv, "CUDA_VISIBLE_DEVICES", gpu=True)

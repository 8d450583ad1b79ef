"""Compare every text model of transformers with plain PyTorch: `python -m benchmarks.models [NAME ...]`.

It skips the classes that already have a result, and writes docs/models.md once every class has one.
"""

import argparse
import contextlib
import gc
import importlib
import os
import sys
import tempfile
from pathlib import Path

from benchmarks.models.processes import Limits
from finetune.console import logs

# Imported once, before the forks. Otherwise each class would spend most of its time on them.
_PRELOADED = (
    "bitsandbytes",
    "deepspeed",
    "engines.api",
    "engines.backends.pipeline.backend",
    "engines.backends.tensor_parallel.backend",
    "engines.models.adapters.source",
    "finetune.jobs.classify.setup",
    "finetune.console.summary",
    "finetune.inputs.clm.examples",
    "finetune.jobs.completions",
    "finetune.jobs.evaluate_only",
    "scipy.stats",
    "sklearn.metrics",
    "timm",
    "transformers.models.auto.tokenization_auto",
    "transformers.models.llama.modeling_llama",
)


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.models", description=__doc__)
    parser.add_argument("names", nargs="*", help="Run these again: classes, model types, or kinds such as causal-lm.")
    parser.add_argument("--failed", action="store_true", help="Repeat the checks that were wrong or untested.")
    parser.add_argument("--checks", nargs="*", help="Repeat only these checks of the named classes. Default: all.")
    parser.add_argument("--results", type=Path, default=Path("checkpoints/model-sweep"), help="The folder for results.")
    parser.add_argument("--seconds", type=float, default=180, help="The time limit for one class.")
    parser.add_argument("--gigabytes", type=float, default=4, help="The memory limit for one class.")
    return parser.parse_args()


def preload(scratch: Path) -> None:
    """Import the libraries and train two tiny models, so that the forked processes need no setup of their own."""
    # The libraries read these as they are imported. Some configs would fetch a sub-config from the hub.
    os.environ.update(HF_HUB_OFFLINE="1", HF_DATASETS_CACHE=str(scratch), CUDA_VISIBLE_DEVICES="")
    os.environ.update(OMP_NUM_THREADS="1", GLOO_SOCKET_IFNAME="lo", TOKENIZERS_PARALLELISM="false")
    logs.set_up(verbose=False)
    for name in _PRELOADED:
        importlib.import_module(name)
    from benchmarks.models.case import Case
    from benchmarks.models.checks import check_lora

    for name in ("LlamaForCausalLM", "BertForSequenceClassification"):
        case = Case(name, scratch / name)
        case.write_files()
        with contextlib.redirect_stdout(sys.stderr):
            check_lora(case)
    gc.freeze()


def main(arguments: argparse.Namespace) -> int:
    from benchmarks.models import classes, page, sweep
    from benchmarks.models.findings import has_verdict, read_findings

    arguments.results.mkdir(parents=True, exist_ok=True)
    results = {name: read_findings(arguments.results / f"{name}.json") for name in classes.all_classes()}
    if unknown := [word for word in arguments.names if not classes.classes_named(word)]:
        print(f"error: {unknown[0]} is not a class, a model type or a kind of model.", file=sys.stderr)
        return 2
    named = [name for word in arguments.names for name in classes.classes_named(word)]
    failed = [name for name in results if arguments.failed and has_verdict(results[name], "wrong", "untested")]
    asked_checks = sweep.CHECKS if arguments.checks is None else arguments.checks
    limits = Limits(arguments.seconds, arguments.gigabytes * 1e9)
    for name in dict.fromkeys(named + failed or [name for name in results if not results[name]]):
        start = sum(os.times()[:4])
        checks = asked_checks if name in named else ()
        results[name] = sweep.sweep_class(name, arguments.results, checks, limits)
        verdicts = ", ".join(f"{check} {finding.verdict}" for check, finding in results[name].items())
        print(f"{name} ({sum(os.times()[:4]) - start:.1f} s): {verdicts}", flush=True)
    if all(results.values()):
        page.PAGE.write_text(page.page(results), "utf-8")
    return int(any(has_verdict(findings, "wrong") for findings in results.values()))


if __name__ == "__main__":
    options = parse_arguments()
    with tempfile.TemporaryDirectory(prefix="sweep-cache-") as folder:
        preload(Path(folder))
        sys.exit(main(options))

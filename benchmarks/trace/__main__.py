"""Traces one training step of each case on a fake GPU, and prints its counts and a model of its time on an H100.

    python -m benchmarks.trace 135M,zero2 1.5B,lora 8B,zero3,ranks=8,micro_batches=1

A case is a model (tiny, 135M, 0.5B, 1.5B, 8B, 70B, bert, t5 or bart), then any of: zero1, zero2, zero3, zero2_offload,
zero3_offload; classify, dpo, reward, tag, qa, mlm; lora, qlora, gradient_checkpointing, offload_activations, fp16;
ranks=1, sequence_parallel_size=1, micro_batches=2, tokens=4096 (of a micro-batch), length=1024 (of an example); a size
of the model, such as num_hidden_layers=4. An offloaded optimizer takes real memory and time.
"""

import argparse
from collections import Counter
from collections.abc import Mapping

from benchmarks.harness import print_table
from benchmarks.trace import counts, h100
from benchmarks.trace.cases import TraceCase
from benchmarks.trace.records import Site
from benchmarks.trace.tracer import Tracer

_PARTS = ("step", "parameter", "logit", "plan")
_MIN_FRACTION = 0.003


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("cases", nargs="+", metavar="CASE")
    parser.add_argument("--only", nargs="+", choices=_PARTS, default=_PARTS, help="each part takes traces of its own")
    parser.add_argument("--operators", action="store_true", help="list the bytes by operator and source line")
    options = parser.parse_args()
    try:
        cases = {text: TraceCase.parse(text) for text in options.cases}
    except ValueError as error:
        parser.error(str(error))
    with Tracer() as tracer:
        for text, case in cases.items():
            print(f"\n{text}", flush=True)
            if "step" in options.only:
                _print_step(tracer, case, options.operators)
            if "plan" in options.only:
                _print_memory(tracer, case, options.operators)
            if "parameter" in options.only:
                _print_step_costs(tracer, case, options.operators)
            if "logit" in options.only and not case.is_classifier:
                _print_sum("Bytes for each logit", counts.bytes_per_logit(tracer, case), options.operators)
        if "step" in options.only:
            _print_model(tracer, cases)


def _print_step(tracer: Tracer, case: TraceCase, lists_operators: bool) -> None:
    trace = tracer.trace(case)
    print(f"  {trace.trainable:,} of {trace.parameters:,} parameters train", end="; ")
    print(f"{case.micro_batches} x {case.tokens:,} tokens on each of {case.ranks} rank{'s' if case.ranks > 1 else ''}")
    print(f"  Kernels: {len(trace.kernels):,}")
    gigabytes = {site: size / 1e9 for site, size in counts.bytes_by_site(trace).items()}
    _print_sum("GB outside matrix multiplications and attention", gigabytes, lists_operators)
    _print_sum("Waits for the device", Counter(trace.waits), lists=True)
    if case.ranks > 1:
        _print_sum("Host collectives", Counter(trace.host_collectives), lists=True)


def _print_memory(tracer: Tracer, case: TraceCase, lists_operators: bool) -> None:
    trace, plan = tracer.trace(case), tracer.planned(case)
    gigabytes = {site: size / 1e9 for site, size in trace.held_at_peak.items()}
    _print_sum("GB of tensors at the peak", gigabytes, lists_operators)
    print(f"  The same in the plan: {plan['tensors'] / 1e9:.4g} ({plan['tensors'] / trace.peak - 1:+.1%})")
    print(f"  GB pinned on the host, by this rank: {trace.pinned / 1e9:.4g}")
    print(f"  GB on the host in the plan, for all of a machine's ranks and their libraries: {plan['host'] / 1e9:.4g}")


def _print_step_costs(tracer: Tracer, case: TraceCase, lists_operators: bool) -> None:
    moved, waits = counts.bytes_per_parameter(tracer, case), counts.waits(tracer, case)
    _print_sum("Bytes for each parameter, in a micro-batch", moved.micro_batch, lists_operators)
    _print_sum("Bytes for each parameter, in the update", moved.step, lists_operators)
    _print_sum("Waits in a micro-batch", waits.micro_batch, lists=True)
    _print_sum("Waits in the rest of a step", waits.step, lists=True)


def _print_sum(title: str, sites: Mapping[Site, float], lists: bool) -> None:
    total = sum(sites.values())
    print(f"  {title}: {total:.4g}", flush=True)
    for (name, source), size in sorted(sites.items(), key=lambda item: -item[1]):
        if lists and abs(size) >= _MIN_FRACTION * total:
            print(f"  {size:10.3g}  {name}, {source}")


def _print_model(tracer: Tracer, cases: Mapping[str, TraceCase]) -> None:
    print(f"\nMilliseconds per step on an H100: A MODEL, NOT A MEASUREMENT. It assumes {h100.ASSUMPTIONS}\n")
    rows = []
    for text, case in cases.items():
        model = h100.modelled(tracer.trace(case), case)
        times = (*model.gpu.values(), sum(model.gpu.values()), model.host)
        rows.append([text, *(f"{seconds * 1e3:.0f}" for seconds in times), f"{model.mfu:.0%}"])
    print_table(["Case", *h100.CATEGORIES, "GPU", "Host", "MFU"], rows)


if __name__ == "__main__":
    main()

"""How soon a streamed run starts, how fast its readers are, how long its loop waits for them, and its memory.

    python -m benchmarks.streaming --shards 10000 100000

The corpus is hard links to a few gzipped JSON Lines files of made-up documents. Each size is one `finetune clm
--streaming --group_texts` in a new process with an empty cache, on a small model with a real tokenizer.
"""

import argparse
import gzip
import json
import random
import subprocess
import tempfile
import time
from collections.abc import Iterator
from contextlib import closing, suppress
from pathlib import Path

import psutil

from benchmarks.harness import on_fresh_ranks, print_table
from finetune.flags.command_line import module_command
from finetune.jobs.samples import sample_path

_COLUMNS = ("Shards", "Text", "Listing and sample", "Readers", "First step", "Step", "Data in a step", "Peak memory")
_DISTINCT_SHARDS = 8
_DOCUMENTS = 4000
_MAX_LENGTH = 512
_BATCH_SIZE = 4
_TIMED_EXAMPLES = 7000


def write_corpus(folder: Path, shards: int) -> int:
    """Return the bytes of text in all the shards."""
    generator, words = random.Random(0), sample_path("clm_train.jsonl").read_text().replace('"', " ").split()
    originals, size = [folder / f"original-{number}" for number in range(_DISTINCT_SHARDS)], 0
    for path in originals:
        texts = [" ".join(generator.choices(words, k=generator.randint(50, 800))) for _ in range(_DOCUMENTS)]
        path.write_bytes(gzip.compress("".join(json.dumps({"text": text}) + "\n" for text in texts).encode(), 1))
        size += sum(map(len, texts))
    (folder / "corpus").mkdir()
    for number in range(shards):
        (folder / f"corpus/shard-{number:06}.jsonl.gz").hardlink_to(originals[number % len(originals)])
    return size * shards // len(originals)


def save_model(folder: Path, tokenizer_name: str) -> None:
    from transformers import AutoTokenizer, LlamaConfig, LlamaForCausalLM

    tokenizer = AutoTokenizer.from_pretrained(tokenizer_name)
    sizes = {"hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 2, "num_attention_heads": 4}
    LlamaForCausalLM(LlamaConfig(vocab_size=len(tokenizer), **sizes)).save_pretrained(folder)
    tokenizer.save_pretrained(folder)


def measure_readers(folder: Path, tokenizer_name: str) -> list[str]:
    """With nothing to train, so the readers are never idle."""
    from transformers import AutoTokenizer

    from engines.data.stream_reader import Cursor, StreamReader
    from finetune.inputs.clm.options import ClmDataOptions
    from finetune.inputs.clm.streams import load_clm_streams

    save_model(folder / "model", tokenizer_name)
    tokenizer = AutoTokenizer.from_pretrained(folder / "model")
    files = (str(folder / "corpus"),)
    options = ClmDataOptions(streaming=True, train_file=files, group_texts=True, max_length=_MAX_LENGTH)
    start = time.perf_counter()
    examples = load_clm_streams(options, tokenizer, model_limit=None, cache_dir=str(folder / "readers"), seed=0)
    listed = time.perf_counter()
    ((name, stream),) = examples.streams.sources.items()
    reader = StreamReader(
        name,
        stream,
        Cursor.first(stream, shuffle=True),
        seed=0,
        shuffle=True,
        length=lambda example: len(example["input_ids"]),
        verify=True,
    )
    with closing(reader):
        tokens = sum(example[0] for _ in range(_TIMED_EXAMPLES) if (example := reader.take()))
        return [f"{listed - start:.1f} s", f"{tokens / (time.perf_counter() - listed):,.0f} tokens/s"]


def measure_run(folder: Path, steps: int) -> list[str]:
    run = folder / "run"
    flags = f"""
        --model_name_or_path {folder}/model --train_file {folder}/corpus --cache_dir {folder}/cache --output_dir {run}
        --streaming --group_texts --max_length {_MAX_LENGTH} --global_batch_size {_BATCH_SIZE} --max_steps {steps}
        --bf16 false --sample_answers 0 --profile --profile_steps {steps}
    """
    start, first_step, peak = time.perf_counter(), 0.0, 0
    with (folder / "log").open("w") as log:
        process = psutil.Popen([*module_command("finetune.clm"), *flags.split()], stdout=log, stderr=subprocess.STDOUT)
    while process.poll() is None:
        if not first_step and "step 1/" in (folder / "log").read_text():
            first_step = time.perf_counter() - start
        if first_step:
            peak = max(peak, _memory(process))
        time.sleep(1 if first_step else 0.1)
    if process.returncode:
        raise SystemExit((folder / "log").read_text())
    events = json.loads((run / "trace.json").read_text())["traceEvents"]
    step, data = ([event["dur"] / 1e3 for event in events if event.get("cat") == kind] for kind in ("step", "data"))
    wait = f"{sum(data) / len(step):.1f} ms (longest {max(data):.0f})"
    return [f"{first_step:.1f} s", f"{sum(step) / len(step):,.0f} ms", wait, f"{peak / 1e6:,.0f} MB"]


def _memory(process: psutil.Process) -> int:
    """Of a process and its readers. A page that they share counts once."""
    with suppress(psutil.Error):
        return sum(each.memory_full_info().pss for each in (process, *process.children(recursive=True)))
    return 0


def _rows(arguments: argparse.Namespace) -> Iterator[list[str]]:
    for shards in arguments.shards:
        with tempfile.TemporaryDirectory() as name:
            folder = Path(name)
            size = write_corpus(folder, shards)
            (readers,) = on_fresh_ranks(1, measure_readers, folder, arguments.tokenizer)
            yield [f"{shards:,}", f"{size / 1e9:,.0f} GB", *readers, *measure_run(folder, arguments.steps)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--shards", type=int, nargs="+", default=[10_000, 100_000])
    parser.add_argument("--steps", type=int, default=20)
    parser.add_argument("--tokenizer", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    print_table(_COLUMNS, _rows(parser.parse_args()))


if __name__ == "__main__":
    main()

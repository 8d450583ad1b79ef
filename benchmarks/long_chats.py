"""How the time that one chat takes to become an example grows with its messages.

    python -m benchmarks.long_chats --messages 100 1000 10000

The chat is an agent's: a question, a tool call, its result and a reply, over and over.
"""

import argparse
import json
import tempfile
import time
from pathlib import Path
from typing import Any

from finetune.inputs.clm.examples import load_clm_examples
from finetune.inputs.clm.options import ClmDataOptions
from finetune.jobs.clm.flags import SAMPLE_MODEL
from finetune.modeling.loading import load_tokenizer
from finetune.modeling.options import ModelOptions


def chat_of(count: int) -> list[dict[str, Any]]:
    messages: list[dict[str, Any]] = []
    for number in range(count // 4):
        messages += [
            {"role": "user", "content": f"How many of part {number} are left?"},
            {"role": "assistant", "content": "", "tool_calls": [{"name": "stock", "arguments": {"part": number}}]},
            {"role": "tool", "content": f"{number % 9}"},
            {"role": "assistant", "content": f"There are {number % 9}."},
        ]
    return messages


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--messages", type=int, nargs="+", default=[100, 1_000, 10_000])
    parser.add_argument("--model", default=SAMPLE_MODEL)
    parser.add_argument("--chat_template", default="chatml")
    flags = parser.parse_args()
    tokenizer = load_tokenizer(ModelOptions(model_name_or_path=flags.model))
    print("| Messages | Tokens | CPU time |\n|---|---|---|")
    for count in flags.messages:
        with tempfile.TemporaryDirectory() as folder:
            data = Path(folder, "chat.jsonl")
            data.write_text(json.dumps({"messages": chat_of(count)}) + "\n")
            options = ClmDataOptions(train_file=(str(data),), chat_template=flags.chat_template, max_length=10**7)
            start = time.process_time()
            train = load_clm_examples(options, tokenizer, model_limit=None, cache_dir=folder, seed=0).train
            seconds = time.process_time() - start
            print(f"| {count:,} | {train.total_tokens:,} | {seconds:.2f} s |", flush=True)


if __name__ == "__main__":
    main()

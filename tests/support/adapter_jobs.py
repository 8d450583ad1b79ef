"""The causal-LM job and the export, called in this process on a tiny base."""

import json

from finetune import clm
from finetune.commands.export import command

CHATS = [
    {"messages": [{"role": "user", "content": f"Count to {n}."}, {"role": "assistant", "content": "1 2 3 4"[: 2 * n]}]}
    for n in range(1, 5)
]
NO_TRIAL = ("--packing", "false", "--fused_loss", "false")
MARKERS = ("<|im_start|>", "<|im_end|>")


def fine_tune(base, folder, *flags, data=None):
    if data is None:
        data = folder.with_name("chats.jsonl")
        data.write_text("".join(json.dumps(chat) + "\n" for chat in CHATS))
    usual = ["--max_steps", 2, "--save_steps", 1, "--learning_rate", 0.02, "--lr_scheduler_type", "constant"]
    words = ["--model_name_or_path", base, "--train_file", data, "--validation_file", data, "--output_dir", folder]
    clm.main([str(word) for word in (*words, *usual, "--bf16", "false", *flags)])
    return folder


def export(source, folder, *flags):
    command.main([str(word) for word in (source, "--output_dir", folder, *flags)])
    return folder


def read_json(path):
    return json.loads(path.read_bytes())

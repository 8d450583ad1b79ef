"""Writes and reads configs and tokenizers with transformers 4.57, in a process of its own.

`make install` puts that version in a folder of the environment.
"""

import json
import os
import subprocess
import sys
from pathlib import Path

FOLDER = Path(sys.prefix, "transformers-4")
TEXTS = ["My chain is noisy, 12 times out of 345.", " two  spaces\nand <|tool|> a gearbox<|stop|>"]


def call(function, *arguments):
    """Call a function of this module, with arguments and a result that are JSON."""
    words = [sys.executable, "-P", __file__, function.__name__, json.dumps(arguments, default=str)]
    variables = os.environ | {"PYTHONPATH": str(FOLDER), "USE_TORCH": "0", "HF_HUB_OFFLINE": "1"}
    done = subprocess.run(words, env=variables, capture_output=True, text=True, timeout=120)
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout.splitlines()[-1])


def write_bases(folder, configs, corpus):
    """A folder for each config. Llama's tokenizer is SentencePiece's, and the others' is a byte-level BPE."""
    import sentencepiece
    import tokenizers
    import transformers

    prefix, special = f"{folder}/pieces", {"additional_special_tokens": ["<|user|>"]}
    sentencepiece.SentencePieceTrainer.train(
        input=corpus, model_prefix=prefix, model_type="bpe", vocab_size=400, byte_fallback=True, minloglevel=2
    )
    merges = tokenizers.ByteLevelBPETokenizer()
    merges.train([corpus], vocab_size=400, special_tokens=["<|endoftext|>"], show_progress=False)
    pieces = transformers.LlamaTokenizerFast(vocab_file=f"{prefix}.model", legacy=False, **special)
    byte_level = transformers.GPT2TokenizerFast(*merges.save_model(folder), **special)
    for name, values in configs.items():
        transformers.AutoConfig.for_model(**values).save_pretrained(f"{folder}/{name}")
        tokenizer = pieces if name == "llama" else byte_level
        tokenizer.chat_template = "{% for message in messages %}{{ message.content + eos_token }}{% endfor %}"
        tokenizer.save_pretrained(f"{folder}/{name}", save_jinja_files=False)


def read(folders):
    import transformers

    assert transformers.__version__.startswith("4.57.")
    readings = {}
    for name, folder in folders.items():
        tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
        readings[name] = {
            "config": transformers.AutoConfig.from_pretrained(folder).to_dict() | {"_name_or_path": None},
            "ids": tokenizer(TEXTS)["input_ids"],
            "special": tokenizer.special_tokens_map,
            "template": tokenizer.chat_template,
        }
    return readings


if __name__ == "__main__":
    print(json.dumps(globals()[sys.argv[1]](*json.loads(sys.argv[2]))))

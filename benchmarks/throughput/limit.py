"""The least time that a workload could take here: its matrix multiplications, at a large square one's speed."""

import statistics
import time
from itertools import pairwise

from benchmarks.throughput.work import Work

_SECONDS, _SIZE = 2, 2048


def matmul_rate(*, bf16: bool) -> float:
    """FLOP/s, with this process's threads."""
    import torch

    left, right, out = torch.randn(3, _SIZE, _SIZE, dtype=torch.bfloat16 if bf16 else torch.float32)
    marks = [time.perf_counter()]
    while marks[-1] < marks[0] + _SECONDS:
        torch.mm(left, right, out=out)
        marks.append(time.perf_counter())
    return 2 * _SIZE**3 / statistics.median(end - start for start, end in pairwise(marks))


def matrix_flops(work: Work) -> float:
    """Without padding, attention's masked half, unlabelled logits and BERT's last feed-forward block past [CLS]."""
    import torch
    import transformers

    config = transformers.AutoConfig.from_pretrained(work.model)
    with torch.device("meta"):
        model = transformers.AutoModel.from_config(config)
    linears = [
        module for name, module in model.named_modules() if isinstance(module, torch.nn.Linear) and "layer" in name
    ]
    hidden_size, layers = config.hidden_size, config.num_hidden_layers
    lengths = [len(row["input_ids"]) for row in work.rows]
    # A matmul is 2 FLOPs per weight and token. The backward pass has one for the input, and one for a trained weight.
    matmuls = 2 if work.lora_r else 3
    weights = matmuls * sum(linear.weight.numel() for linear in linears)
    weights += 3 * (work.lora_r or 0) * sum(sum(linear.weight.shape) for linear in linears)
    flops = 2 * weights * sum(lengths)
    pairs = sum(length * length for length in lengths)
    if work.job == "clm":
        labelled = sum(label != -100 for row in work.rows for label in row["labels"][1:])
        flops += 2 * matmuls * hidden_size * config.vocab_size * labelled + 3 * 2 * hidden_size * layers * pairs
    else:
        unread = 2 * hidden_size * config.intermediate_size * (sum(lengths) - len(lengths))
        flops += 3 * 4 * hidden_size * layers * pairs - 2 * matmuls * unread
    return work.epochs * flops

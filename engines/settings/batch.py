"""The settings for batches and micro-batches, and for the fast paths that run them."""

from dataclasses import dataclass

from engines.options import option

DEFAULT_GLOBAL_BATCH_SIZE = 32
MAX_DATALOADER_WORKERS = 1024


@dataclass(frozen=True, kw_only=True)
class BatchSettings:
    global_batch_size: int | None = option(
        None,
        "The effective batch size: examples per optimizer step, whatever the number of GPUs. Default: "
        f"{DEFAULT_GLOBAL_BATCH_SIZE}.",
        group="batch",
        at_least=1,
    )
    per_device_train_batch_size: int | None = option(
        None,
        "The micro-batch size: the most examples per device in one forward pass. Without global_batch_size, the "
        "effective batch size is this, times gradient_accumulation_steps, times the data parallel size.",
        group="batch",
        at_least=1,
    )
    gradient_accumulation_steps: int | None = option(
        None,
        "Micro-batches to accumulate before each optimizer step. If this is the only batch flag given, "
        "per_device_train_batch_size is 8.",
        group="batch",
        at_least=1,
    )
    per_device_eval_batch_size: int | None = option(
        None,
        "The most examples per device in one evaluation forward pass. Default: as in training.",
        group="batch",
        at_least=1,
    )
    max_tokens_per_microbatch: int | None = option(
        None,
        "The most tokens in one micro-batch; a longer example runs alone. Lower it if you run out of memory: it "
        "changes memory use and speed, not the result. Default: 1024 on a CPU; on a GPU 4096, raised to at most "
        "16384 once two steps have shown that there is enough memory.",
        group="batch",
        at_least=1,
    )
    packing: bool | None = option(
        None,
        "Concatenate the examples of a micro-batch with no padding (padding-free sequence packing). Default: on if "
        "the model passes a check at startup. If you set this flag, a failed check is an error.",
        group="batch",
    )
    fused_loss: bool | None = option(
        None,
        "Use a fused linear cross-entropy: compute a language model's logits and loss in chunks, at labelled "
        "positions only, to save memory. Default: on if the model passes a check at startup. If you set this flag, a "
        "failed check is an error.",
        group="batch",
    )
    fused_layers: bool | None = option(
        None,
        "Use fused kernels (Liger's on a GPU) for norms, RoPE, SwiGLU, LoRA, linear and dropout layers, to save time "
        "and memory. Default: on, unless there is a custom loss_fn.",
        group="batch",
    )
    torch_compile: bool = option(
        False,
        "Compile the model's repeated block with torch.compile, once for all layers and sequence lengths. If it "
        "cannot be compiled, the run logs why and continues uncompiled.",
        group="batch",
    )
    shuffle: bool = option(True, "Shuffle the training examples in each epoch.", group="batch")
    dataloader_drop_last: bool = option(False, "Drop the last batch of each epoch if it is incomplete.", group="batch")
    dataloader_num_workers: int = option(
        0,
        "DataLoader worker processes per rank. On a GPU, `vision` starts up to 8 unless this is given.",
        group="batch",
        at_least=0,
        at_most=MAX_DATALOADER_WORKERS,
    )

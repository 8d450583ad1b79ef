"""From the other tools' DeepSpeed and FSDP settings to a ZeRO stage, and from their batch sizes to ours."""

import re
from pathlib import Path

from engines.errors import UsageError
from finetune.commands.convert.conversion import Conversion
from finetune.commands.convert.keys import Keys, as_number, is_off

# The names of the files that Axolotl, LLaMA-Factory and TRL come with.
_STOCK_CONFIG = re.compile(
    r"(?:zero|ds_z)([0-3])(?:_bf16|_torch_compile)?(_(?:cpu)?offload(?:_all|_params)?)?(?:_config)?"
)
_BATCH_FLAGS = ("per_device_train_batch_size", "gradient_accumulation_steps")


def bundled_config(path: str) -> str | None:
    """Our name for a DeepSpeed config that another tool comes with. Stage 0 is ""."""
    if (found := _STOCK_CONFIG.fullmatch(Path(path).stem)) is None:
        return None
    return "" if found[1] == "0" else f"zero{found[1]}{'_offload' if found[2] else ''}"


def set_sharding(conversion: Conversion, keys: Keys) -> None:
    if isinstance(keys.peek("deepspeed"), dict):
        keys.take("deepspeed")
        conversion.todo["deepspeed"] = "Save this mapping as a JSON file, and set deepspeed to its path."
    elif path := keys.text("deepspeed", None):
        bundled = None if Path(path).is_file() else bundled_config(path)
        if bundled == "":
            conversion.unused.append("deepspeed")
        else:
            conversion.set("deepspeed", bundled or path, f"for {path}" if bundled else "", key="deepspeed")
    conversion.ignore(keys, "fsdp_version", "fsdp_transformer_layer_cls_to_wrap", "fsdp_final_state_dict_type")
    modes, config = keys.take("fsdp"), keys.take("fsdp_config")
    if is_off(modes) and not config:
        conversion.unused += ["fsdp"] if modes else []
        return
    settings = {key.removeprefix("fsdp_"): value for key, value in config.items()} if isinstance(config, dict) else {}
    words = f"{modes} {settings.get('sharding_strategy')} {settings.get('reshard_after_forward')}".lower()
    keeps_weights = "shard_grad_op" in words or is_off(settings.get("reshard_after_forward", True))
    offloads = "offload" in words or not is_off(settings.get("offload_params"))
    stage = f"zero{2 if keeps_weights else 3}{'_offload' if offloads else ''}"
    conversion.set("deepspeed", stage, "in place of FSDP (fsdp, fsdp_config)")
    if not is_off(settings.get("activation_checkpointing")):
        conversion.set("gradient_checkpointing", True, "from fsdp_config")


def settle_parallelism(conversion: Conversion) -> None:
    """Tensor parallelism combines with neither ZeRO-3 nor sequence parallelism."""
    if _count(conversion, "tensor_parallel_size") == 1:
        return
    if _count(conversion, "sequence_parallel_size") > 1:
        conversion.todo["tensor_parallel_size"] = "It does not combine with sequence_parallel_size. Keep one of them."
    if (stage := conversion.flags.get("deepspeed")) in ("zero3", "zero3_offload"):
        conversion.set("deepspeed", stage.replace("3", "2"))
        conversion.differences["tensor_parallel_size"] = "Its replicas use ZeRO-2, so they do not shard the weights."


def set_batch(conversion: Conversion, example_length: int) -> None:
    """Keep the size of a step, on the given number of GPUs or else on any number."""
    per_device, accumulation = (_count(conversion, flag) for flag in _BATCH_FLAGS)
    sequence_ranks = _count(conversion, "sequence_parallel_size")
    remark = ""
    if conversion.packs:
        row = _count(conversion, "max_length")
        tokens, length = per_device * row, min(example_length, row)
        remark = (
            f"The batch counted rows packed to {row:,} tokens, and here it counts examples. This ASSUMES {length:,} "
            "tokens an example. To measure that, divide the tokens by the examples that `finetune inspect clm --config "
            "THIS_FILE` prints, and convert again with --example_length."
        )
        per_device = round(tokens / length)
        conversion.set("per_device_train_batch_size", per_device, remark)
        conversion.set("max_tokens_per_microbatch", -(-tokens // sequence_ranks), "as many as the packed rows held")
        conversion.drop("per_device_eval_batch_size")
    if conversion.num_gpus is None:
        return
    replica = sequence_ranks * _count(conversion, "tensor_parallel_size")
    if conversion.num_gpus % replica:
        raise UsageError(f"--num_gpus must be a multiple of {replica}, the GPUs that share a batch in this config.")
    factors = f"Per device {per_device} x accumulation {accumulation} x replicas {conversion.num_gpus // replica}."
    for flag in _BATCH_FLAGS:
        conversion.flags.pop(flag, None)
    size = per_device * accumulation * conversion.num_gpus // replica
    conversion.set("global_batch_size", size, f"{factors} {remark}".strip())


def _count(conversion: Conversion, flag: str) -> int:
    number = as_number(conversion.flags.get(flag, 1))
    if number is None or number < 1 or not number.is_integer():
        raise UsageError(f"{conversion.origins.get(flag, flag)} must be a whole number above 0.")
    return int(number)

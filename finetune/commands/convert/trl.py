"""Converts a config of TRL's command line. The defaults and meanings are those of version 1.21."""

import re
import typing
from pathlib import Path

from engines.errors import UsageError
from finetune.commands.convert import adapters, data, layout, trainer
from finetune.commands.convert.conversion import Conversion, JobName, Source
from finetune.commands.convert.flags import TrlTrainer
from finetune.commands.convert.keys import Keys, is_off
from finetune.flags.other_tools import Tool

_JOBS: dict[TrlTrainer, JobName] = {"sft": "clm", "reward": "reward"}
_LEARNING_RATES = {"clm": 2e-5, "dpo": 1e-6, "reward": 1e-4}
_OWN_KEYS: dict[TrlTrainer, tuple[str, ...]] = {
    "sft": ("packing", "dataset_text_field", "assistant_only_loss", "completion_only_loss", "max_seq_length"),
    "kto": ("desirable_weight", "undesirable_weight"),
    "cpo": ("cpo_alpha", "simpo_gamma"),
    "reward": ("center_rewards_coefficient",),
}
_TRAINERS_OF_LOSSES: dict[str, TrlTrainer] = {
    "kto": "kto",
    "simpo": "cpo",
    "nll": "sft",
    "chunked_nll": "sft",
    "dft": "sft",
}
_ONLINE_KEYS = ("num_generations", "reward_funcs", "reward_model_name_or_path", "teacher_model_name_or_path")
_NO_EFFECT = ("eval_packing", "shuffle_dataset", "num_machines", "machine_rank", "main_process_*")


def convert(keys: Keys, named: TrlTrainer | None) -> Conversion:
    conversion, kind = start("trl", keys, named)
    convert_data(conversion, keys)
    convert_training(conversion, keys, kind)
    imply_defaults(conversion)
    return conversion


def start(tool: Tool, keys: Keys, named: TrlTrainer | None) -> tuple[Conversion, TrlTrainer]:
    if online := [key for key in _ONLINE_KEYS if key in keys]:
        raise UsageError(f"{keys.file}: {online[0]} belongs to a trainer that has no job here, such as GRPO's.")
    if "model_name_or_path" not in keys:
        keys.refuse("model_name_or_path", "given")
    kind, is_guess = (named, False) if named else _trainer_of(keys)
    conversion = Conversion(tool, _JOBS.get(kind, "dpo"))
    conversion.copy(keys, {"model_name_or_path": "model_name_or_path"})
    if is_guess:
        conversion.guess = f"The file does not name its trainer, and is taken to be for {kind}. If not, pass --trainer."
    return conversion, kind


def convert_data(conversion: Conversion, keys: Keys) -> None:
    if conversion.job == "clm":
        conversion.copy(keys, {"streaming": "streaming", "dataset_streaming": "streaming"})
    evaluates = not is_off(keys.peek("eval_strategy") or keys.peek("evaluation_strategy"))
    if "datasets" not in keys:
        source: Source = {
            "dataset_name": keys.required("dataset_name"),
            "dataset_config_name": keys.text("dataset_config", None),
        }
        source["dataset_train_split"] = keys.text("dataset_train_split", None)
        if evaluates:
            source["dataset_validation_split"] = keys.text("dataset_test_split", "test")
        conversion.sources.append({flag: value for flag, value in source.items() if value})
    for entry in keys.entries("datasets"):
        conversion.sources.append(source := data.located(conversion, entry))
        if "fraction" in entry:
            source["weight"] = entry.number("fraction", None)
            conversion.differences["fraction"] = (
                "The shares are kept. An epoch has as many examples as all the sources, so a small one may repeat."
            )
        keep_columns(conversion, entry, source)
        trainer.report_rest(conversion, entry)
    data.hold_out(conversion, keys, "test_split_size")
    conversion.ignore(keys, "dataset_name", "dataset_config", "dataset_train_split", "dataset_test_split")


def keep_columns(conversion: Conversion, entry: Keys, source: Source) -> None:
    """Name the columns of the shape that `columns` selects, since the data may have those of another shape too."""
    columns = set(entry.texts("columns"))
    shapes = [{"messages": "messages"}, {"prompt": "prompt", "completion": "completion"}, {"text": "text"}]
    shape = next((shape for shape in shapes if columns >= shape.keys()), None) if conversion.job == "clm" else None
    if shape:
        source |= {f"{name}_column": column for name, column in shape.items()}
    elif columns:
        conversion.unused.append(entry.name("columns"))


def convert_training(conversion: Conversion, keys: Keys, kind: TrlTrainer) -> None:
    _convert_launcher(conversion, keys)
    _convert_model(conversion, keys)
    if kind == "sft":
        _convert_sft(conversion, keys)
    else:
        _convert_preference(conversion, keys, kind)
    if "max_length" in keys.idle:
        keys.idle.remove("max_length")
        conversion.todo["max_length"] = "Truncation cannot be turned off. Set max_length to fit the longest example."
    trainer.convert_rest(conversion, keys, _NO_EFFECT)
    if conversion.flags.get("load_in_4bit"):
        conversion.imply(bnb_4bit_use_double_quant=False)
    if conversion.flags.get("use_peft"):
        conversion.imply(lora_dropout=0.05)
    conversion.imply(max_length=1024)


def imply_defaults(conversion: Conversion) -> None:
    conversion.imply(learning_rate=_LEARNING_RATES[conversion.job], gradient_checkpointing=True)
    if not conversion.flags.get("fp16"):
        conversion.imply(bf16=True)
    trainer.imply_trainer_defaults(conversion, logging_steps=10)


def _trainer_of(keys: Keys) -> tuple[TrlTrainer, bool]:
    """The trainer, and whether that is a guess: TRL's is named on the command line."""
    loss = keys.peek("loss_type")
    for kind, own in _OWN_KEYS.items():
        if any(key in keys for key in own) or _TRAINERS_OF_LOSSES.get(str(loss)) == kind:
            return kind, False
    kinds = ("dpo", "kto", "orpo", "cpo") if loss or "beta" in keys else typing.get_args(TrlTrainer)
    path = Path(keys.file).absolute()
    for name in (path.stem, path.parent.name, Path(str(keys.peek("output_dir"))).name):
        # A later stage is named last, as in sft-dpo.
        if words := [word for word in re.split("[^a-z]+", name.lower()) if word in kinds]:
            return typing.cast(TrlTrainer, words[-1]), True
    return kinds[0], True


def _convert_launcher(conversion: Conversion, keys: Keys) -> None:
    conversion.num_gpus = keys.count("num_processes", None)
    if name := keys.text("accelerate_config", None):
        bundled = {"fsdp1": "zero3", "fsdp2": "zero3", "multi_gpu": "", "single_gpu": ""}.get(name)
        if bundled is None and (bundled := layout.bundled_config(name)) is None:
            conversion.differences["accelerate_config"] = "Pass that file to `accelerate launch --config_file`."
        elif bundled:
            conversion.set("deepspeed", bundled, f"for accelerate_config: {name}")
        else:
            conversion.unused.append("accelerate_config")
    if variables := keys.mapping("env"):
        names = ", ".join(variables)
        conversion.todo["env"] = (
            f"Values are not copied, since they may be secrets. Set these in the shell: {names:.300}."
        )


def _convert_model(conversion: Conversion, keys: Keys) -> None:
    loading = keys.mapping("model_init_kwargs")
    conversion.copy(loading, {"revision": "model_revision", "trust_remote_code": "trust_remote_code"})
    trainer.report_rest(conversion, loading, ("*dtype", "attn_implementation", "use_cache", "device_map", "token"))
    if not is_off(keys.peek("use_peft")):
        adapters.set_targets(conversion, keys)
    conversion.ignore(keys, "lora_target_parameters")
    if (path := keys.text("chat_template_path", None)) and path.endswith((".jinja", ".j2")):
        conversion.set("chat_template", path)
    elif path:
        conversion.todo["chat_template_path"] = (
            "Set chat_template to that model's chat_template.jinja, and added_special_tokens to its markers."
        )


def _convert_sft(conversion: Conversion, keys: Keys) -> None:
    conversion.copy(keys, {"dataset_text_field": "text_column", "assistant_only_loss": "assistant_only_loss"})
    is_text = "text_column" in conversion.flags or all("text_column" in source for source in conversion.sources)
    if not is_text and "assistant_only_loss" not in conversion.flags:
        conversion.set("assistant_only_loss", False, "the default of TRL: every token of a chat is trained")
    if not is_text and not all("messages_column" in source for source in conversion.sources):
        _note_joined_texts(conversion)
    is_wrapped = keys.text("packing_strategy", "bfd") == "wrapped"
    if keys.switch("packing") or conversion.packs:
        conversion.packs = not is_text
        if is_text:
            conversion.set("group_texts", True, "a block is a packed row, so the batch keeps its size")
            conversion.set("attend_across_documents", is_wrapped or None)
        elif is_wrapped:
            conversion.differences["packing_strategy"] = "Examples are never split, and never attend to each other."
    elif not all("messages_column" in source for source in conversion.sources):
        conversion.differences["max_length"] = (
            "TRL truncates longer plain text. Here it is split into several examples."
        )
    if (loss := keys.text("loss_type", "nll")) not in ("nll", "chunked_nll"):
        conversion.todo["loss_type"] = f"{loss:.50} is not implemented. The loss is the cross-entropy."
    trainer.report_rest(conversion, keys.mapping("dataset_kwargs"))


def _convert_preference(conversion: Conversion, keys: Keys, kind: TrlTrainer) -> None:
    _note_joined_texts(conversion)
    for key in ("max_prompt_length", "max_completion_length"):
        if keys.take(key):
            conversion.differences[key] = "max_length is the only limit, and a prompt that fills it is left out."
    if kind == "reward":
        return
    losses = keys.texts("loss_type") or [kind if kind in ("kto", "orpo") else "sigmoid"]
    conversion.set("loss_type", losses, key="loss_type")
    conversion.copy(keys, {"loss_weights": "loss_weights"})
    if kind == "kto" and keys.text("train_sampling_strategy", "sequential") == "sequential":
        conversion.imply(shuffle=False)
    if kind == "cpo":
        if losses != ["simpo"]:
            conversion.todo["loss_type"] = "Of CPO's losses, only simpo is implemented. This run would use a reference."
        conversion.copy(keys, {"beta": "beta", "simpo_gamma": "simpo_gamma"})
        conversion.imply(beta=0.1, simpo_gamma=0.5)
        trainer.add_likelihood(conversion, "cpo_alpha", keys.number("cpo_alpha", 1))
    trainer.add_likelihood(conversion, "rpo_alpha", keys.number("rpo_alpha", 0))


def _note_joined_texts(conversion: Conversion) -> None:
    note = "If the prompts are texts and not messages, set chat_template: none. TRL applies no template to texts."
    if conversion.job == "clm":
        note += " If the rows have a text column beside an instruction or a question, set text_column: text."
    conversion.differences["chat_template"] = note

"""Converts a recipe of the alignment handbook, which runs TRL's trainers on data sets that it mixes itself.

A recipe with `dataset_mixer` is for the scripts of version 0.3, and any other is for the later ones.
"""

from pathlib import Path

from finetune.commands.convert import data, templates, trainer, trl
from finetune.commands.convert.conversion import Conversion, Source
from finetune.commands.convert.flags import TrlTrainer
from finetune.commands.convert.keys import Keys, is_off


def convert(keys: Keys, named: TrlTrainer | None) -> Conversion:
    conversion, kind = trl.start("handbook", keys, named)
    conversion.copy(keys, {"tokenizer_name_or_path": "tokenizer_name", "chat_template": "chat_template"})
    conversion.ignore(keys, "hub_model_revision", "base_model_revision", "wandb_run_group")
    is_old = "dataset_mixer" in keys
    if is_old:
        _convert_mixer(conversion, keys, kind)
    elif "dataset_mixture" in keys:
        _convert_mixture(conversion, keys.mapping("dataset_mixture"))
    else:
        trl.convert_data(conversion, keys)
    conversion.ignore(keys, "dataset_name", "dataset_config", "dataset_train_split", "dataset_test_split")
    trl.convert_training(conversion, keys, kind)
    if is_old:
        _finish_old_recipe(conversion, kind)
    else:
        trl.imply_defaults(conversion)
    trainer.resume_by_default(conversion)
    if "chat_template" not in conversion.flags and not conversion.flags.get("group_texts"):
        fallback = "Zephyr's" if is_old else "chatml"
        conversion.set("chat_template", "model", f"for a model that has none, the handbook uses {fallback}")
    return conversion


def _convert_mixture(conversion: Conversion, mixture: Keys) -> None:
    for entry in mixture.entries("datasets") or mixture.refuse("datasets", "given"):
        source: Source = {"dataset_name": entry.required("id")}
        if (config := entry.text("config", "default")) != "default":
            source["dataset_config_name"] = config
        source["dataset_train_split"] = entry.text("split", "train")
        # A weight there is the share of a source's rows that is kept, not its share of the mixture.
        data.take_sample(conversion, entry.name("weight"), source, entry.number("weight", 1))
        trl.keep_columns(conversion, entry, source)
        trainer.report_rest(conversion, entry)
        conversion.sources.append(source)
    data.hold_out(conversion, mixture, "test_split_size")
    trainer.report_rest(conversion, mixture, ("seed",))


def _convert_mixer(conversion: Conversion, keys: Keys, kind: TrlTrainer) -> None:
    mixer, splits = keys.mapping("dataset_mixer"), keys.texts("dataset_splits") or ["train", "test"]
    configs = keys.texts("dataset_configs") or [""] * len(mixer)
    if len(configs) != len(mixer):
        keys.refuse("dataset_configs", "a list with a name for each data set")
    trained = [split for split in splits if "train" in split] or keys.refuse(
        "dataset_splits", "a list with a train split"
    )
    tested = [split for split in splits if split not in trained]
    evaluates = not all(is_off(keys.peek(key)) for key in ("do_eval", "eval_strategy", "evaluation_strategy"))
    # The recipes for run_cpt.py differ from those for run_sft.py only in where they lie.
    is_text = kind == "sft" and ("text_column" in keys or Path(keys.file).absolute().parent.name == "cpt")
    columns = {"text_column": keys.text("text_column", "text")} if is_text else {"messages_column": "messages"}
    for name, config in zip(mixer, configs, strict=True):
        share = mixer.number(name, 1)
        for split in trained:
            source: Source = {"dataset_name": name, **({"dataset_config_name": config} if config else {})}
            source |= {"dataset_train_split": split, **(columns if kind == "sft" else {})}
            if evaluates and tested and split == trained[0]:
                source["dataset_validation_split"] = "+".join(tested)
            data.take_share(conversion, mixer.name(name), source, share)
            conversion.sources.append(source)
    if not conversion.sources:
        keys.refuse("dataset_mixer", "a mapping from data sets to their shares")
    conversion.packs = kind == "sft"
    if keys.switch("auto_insert_empty_system_msg", True) and not is_text:
        if isinstance(template := conversion.flags.get("chat_template"), str):
            remark = "with the empty system message that the handbook inserts"
            conversion.set("chat_template", templates.with_system_message(template), remark)
        else:
            conversion.differences["auto_insert_empty_system_msg"] = "No empty system message is put before a chat."


def _finish_old_recipe(conversion: Conversion, kind: TrlTrainer) -> None:
    # Its scripts take only chats for pairs, and pack by concatenating.
    conversion.differences.pop("chat_template", None)
    if conversion.flags.get("group_texts"):
        conversion.set("attend_across_documents", True)
    elif kind == "sft":
        conversion.differences["packing"] = "Chats are never split, and never attend to each other."
    if kind == "dpo":
        conversion.imply(optim="rmsprop")
    trainer.imply_trainer_defaults(conversion)

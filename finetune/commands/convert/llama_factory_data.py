"""LLaMA-Factory's data sets, which a config names and a dataset_info.json describes."""

import math
from pathlib import Path

from finetune.commands.convert import data
from finetune.commands.convert.conversion import Conversion, Source
from finetune.commands.convert.keys import Keys
from finetune.commands.convert.trainer import report_rest
from finetune.flags.config_file import read_config_file
from finetune.inputs.chat.spellings import COLUMNS, meaning_of

_REGISTRY = "dataset_info.json"
_ONLINE = "ONLINE"
# The columns that have no flag here, and are recognised by these names.
_FIXED_COLUMNS = {
    "query": COLUMNS["context"],
    "system": COLUMNS["system"],
    "history": COLUMNS["history"],
    "tools": COLUMNS["tools"],
    "kto_tag": COLUMNS["kto_label"],
}
_TAGS = {
    "role_tag": ("message", "role"),
    "content_tag": ("message", "content"),
    "user_tag": ("role", "user"),
    "assistant_tag": ("role", "assistant"),
    "system_tag": ("role", "system"),
    "observation_tag": ("role", "tool"),
    "function_tag": ("role", "calling_turn"),
}


def convert_data(conversion: Conversion, keys: Keys, stage: str) -> bool:
    """Return whether all the data sets are known to hold chats, and so have no rows with an `input`."""
    conversion.copy(keys, {"streaming": "streaming"} if conversion.job == "clm" else {})
    registry = _Registry(conversion, keys, stage)
    names = keys.comma_separated("dataset") or keys.refuse("dataset", "given")
    conversion.sources += [registry.source("dataset", name) for name in names]
    for name in (evaluated := keys.comma_separated("eval_dataset")):
        data.evaluate_on(conversion, f"eval_dataset {name}", registry.source("eval_dataset", name))
    data.hold_out(conversion, keys, "val_size")
    if (cap := keys.count("max_samples", None)) is not None:
        _cap_sources(conversion, cap)
        if stage == "pt":
            conversion.differences["max_samples"] = "It counted documents. Here it counts the blocks that they give."
    if keys.text("mix_strategy", "concat") != "concat":
        weights = keys.comma_separated("interleave_probs") or ["1"] * len(names)
        if len(weights) != len(names):
            keys.refuse("interleave_probs", "a number for each data set")
        for source, weight in zip(conversion.sources, weights, strict=True):
            source["weight"] = weight
        conversion.differences["mix_strategy"] = (
            "An epoch has as many examples as the sources together, and does not end when one or all of them run out."
        )
    return registry.chats.issuperset([*names, *evaluated])


def _cap_sources(conversion: Conversion, cap: int) -> None:
    """LLaMA-Factory holds rows out of those that `max_samples` keeps. Here they are held out first."""
    flags = conversion.flags
    if "validation_split_percentage" in flags:
        held_out = flags.get("max_eval_samples") or math.ceil(
            round(cap * flags["validation_split_percentage"] / 100, 6)
        )
        conversion.set("max_eval_samples", held_out, "of each source")
        conversion.set("max_train_samples", max(cap - held_out, 1), "of each source: max_samples, less those held out")
    else:
        conversion.set("max_train_samples", cap, "of each source")
        conversion.set("max_eval_samples", cap if data.evaluates(conversion) else None, "max_samples")
    for source in conversion.sources:
        if source.get("max_train_samples", 0) > flags["max_train_samples"]:
            del source["max_train_samples"]


class _Registry:
    def __init__(self, conversion: Conversion, keys: Keys, stage: str) -> None:
        self._conversion, self._stage = conversion, stage
        self._name = keys.text("dataset_dir", "data")
        # LLaMA-Factory reads it from the working directory, which is usually a folder above the config.
        places = (Path(self._name), *(folder / self._name for folder in Path(keys.file).absolute().parents))
        self._folder = next((place for place in places if (place / _REGISTRY).is_file()), None)
        path = (self._folder or Path()) / _REGISTRY
        self._entries = read_config_file(path, "cannot read") if self._folder else {}
        self._path = str(path)
        self.chats: set[str] = set()

    def source(self, key: str, name: str) -> Source:
        conversion, where = self._conversion, f"{key} {name}"
        if self._name == _ONLINE:
            return {"dataset_name": name}
        if not isinstance(self._entries.get(name), dict):
            cause = f"{self._path} does not list it" if self._folder else f"there is no {self._name}/{_REGISTRY}"
            conversion.todo[where] = (
                f"This is a registered name, and {cause}. Convert in LLaMA-Factory's folder, or put the file or the "
                "Hub dataset in place of TODO."
            )
            return data.placeholder(name)
        entry = Keys(self._entries[name], self._path, name)
        source = self._located(entry, where) | self._columns(entry)
        if "num_samples" in entry:
            source["max_train_samples"] = entry.count("num_samples", None)
            conversion.differences[entry.name("num_samples")] = "These are the first rows, and none is repeated."
        tags = entry.mapping("tags")
        for tag, (place, meaning) in _TAGS.items():
            if tag in tags and meaning_of(place, tags.take(tag)) != meaning:
                conversion.todo[tags.name(tag)] = "This name is not recognised. Rename it in the data."
        for key in ("ranking", "ms_hub_url", "om_hub_url", "file_sha1"):
            entry.take(key)
        report_rest(conversion, entry)
        return source

    def _located(self, entry: Keys, where: str) -> Source:
        split, subset = entry.text("split", "train"), entry.text("subset", None)
        if "hf_hub_url" in entry:
            source = {"dataset_name": entry.required("hf_hub_url"), "dataset_config_name": subset}
            source["dataset_train_split"] = None if split == "train" else split
            return {flag: value for flag, value in source.items() if value}
        if "cloud_file_name" in entry:
            return data.in_files(self._conversion, where, [entry.required("cloud_file_name")])
        if "file_name" in entry and self._folder:
            return {"train_file": [str(self._folder / entry.required("file_name"))]}
        entry.take("script_url")
        self._conversion.todo[where] = "Only files and Hugging Face datasets are read. Put one in place of TODO."
        return data.placeholder(entry.path)

    def _columns(self, entry: Keys) -> Source:
        """The flags for the columns. Those with the usual names need none."""
        conversion, columns = self._conversion, entry.mapping("columns")
        is_chat = entry.text("formatting", "alpaca") != "alpaca"
        if is_chat:
            self.chats.add(entry.path)
        prompt = columns.text("messages", "conversations") if is_chat else columns.text("prompt", "instruction")
        answer = columns.text("response", "output")
        source: Source = {}
        if self._stage == "pt":
            source["text_column"] = prompt
        elif self._stage in ("dpo", "rm"):
            chosen, rejected = columns.text("chosen", "chosen"), columns.text("rejected", "rejected")
            source |= {"prompt_column": prompt, "chosen_column": chosen, "rejected_column": rejected}
        elif is_chat and self._stage == "sft":
            source["messages_column"] = prompt
        elif is_chat and prompt not in COLUMNS["messages"]:
            conversion.todo[columns.name("messages")] = "Rename this column to messages."
        elif not is_chat and (prompt, answer) != ("instruction", "output"):
            source |= {"prompt_column": prompt, "completion_column": answer}
        for key, names in _FIXED_COLUMNS.items():
            if columns.text(key, names[0]) not in names:
                conversion.todo[columns.name(key)] = f"Rename this column to {names[0]}."
        for key in ("images", "videos", "audios"):
            if columns.take(key):
                conversion.todo[columns.name(key)] = "Only text is trained."
        report_rest(conversion, columns)
        return source

"""From the files, folders or hub dataset that a user names to a stream of rows."""

from finetune.inputs.options import DataOptions, SplitName
from finetune.inputs.readers.hub import open_hub_split
from finetune.inputs.readers.paths import resolve_entries
from finetune.inputs.readers.split import FileSplit, Split

__all__ = ["FileSplit", "Split", "open_split"]


def open_split(options: DataOptions, split: SplitName, *, cache_dir: str | None = None) -> Split | None:
    """The data that `options` names for a split, or None. No row is read yet.

    Sample limits and `validation_split_percentage` count examples, not rows, so they are left to the caller.
    """
    if patterns := getattr(options, f"{split}_file"):
        files = resolve_entries(
            patterns, flag=f"--{split}_file", any_suffix=bool(options.file_format), conll=options.expects_conll
        )
        return FileSplit(tuple(files), options, entries=tuple(files.values()), has_parts=split == "validation")
    if options.dataset_name:
        return open_hub_split(options, split, cache_dir)
    return None

"""Validates a caller's dataset or DataLoader, and extracts the parts that the training loop uses."""

import functools
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import torch
import xxhash
from torch.utils.data import (
    BatchSampler,
    DataLoader,
    IterableDataset,
    RandomSampler,
    SequentialSampler,
    TensorDataset,
    default_collate,
)

from engines.errors import UsageError
from engines.system.seeds import seed_host

CollateFn = Callable[[list[Any]], Any]


@dataclass(frozen=True)
class Data:
    """A map-style dataset, with the caller's `collate_fn` and DataLoader options.

    If the dataset has `lengths` (the tokens of each example), a rank reads only its own examples. If it has
    `fingerprint` (a string that changes when the examples do), a resume does not need to read them.
    """

    dataset: Any
    collate_fn: CollateFn | None = None
    loader_settings: Mapping[str, Any] = field(default_factory=dict)
    """The DataLoader's arguments, under their names in `Settings`."""
    worker_options: Mapping[str, Any] = field(default_factory=dict)

    def __len__(self) -> int:
        return len(self.dataset)

    def read(self, index: int, seed: int, epoch: int) -> Any:
        """Read an example. The dataset's own randomness, such as augmentation, is the same on any rank or worker."""
        seed_host(seed, "example", epoch, index)
        return self.dataset[index]

    def fingerprint(self) -> str | None:
        """Return a hash of all the examples, or None if that would mean reading a dataset that may be slow."""
        if isinstance(stated := getattr(self.dataset, "fingerprint", None), str):
            return stated
        if isinstance(self.dataset, TensorDataset):
            return digest(self.dataset.tensors)
        return digest(self.dataset) if type(self.dataset) in (list, tuple) else None


def as_data(given: Any, name: str, collate_fn: CollateFn | None = None) -> Data:
    """Validate a map-style dataset, or a DataLoader over one. `name` names it in error messages."""
    data = unwrap(given, name, collate_fn)
    dataset = data.dataset
    if has_shards(dataset):
        raise UsageError(
            f"{name} is a stream, but evaluation and preference tuning go over all their examples by number. Pass a "
            "map-style dataset, such as list(dataset.take(1000))."
        )
    is_map_style = hasattr(dataset, "__len__") and hasattr(dataset, "__getitem__")
    if not is_map_style or isinstance(dataset, IterableDataset | str | Mapping):
        raise UsageError(
            f"{name} is a {type(dataset).__name__}. Pass a map-style dataset (with __len__ and __getitem__ by "
            "number), or a DataLoader over one: an exact resume has to reach any example directly, and an iterator "
            "can only go on. Training data may also be a datasets.IterableDataset, whose shards can be read again."
        )
    if len(dataset) == 0:
        raise UsageError(f"{name} has no examples.")
    return data


def has_shards(dataset: Any) -> bool:
    """Whether it is a `Stream`, or can be read shard by shard as a `datasets.IterableDataset` can."""
    is_iterable_by_shard = all(hasattr(dataset, name) for name in ("num_shards", "shard", "__iter__"))
    is_map_style = hasattr(dataset, "__len__") and hasattr(dataset, "__getitem__")
    return not is_map_style and (is_iterable_by_shard or hasattr(dataset, "last_shard"))


def total_tokens(dataset: Any) -> int | None:
    """The tokens of all examples, if the dataset states them or its `lengths`."""
    if (stated := getattr(dataset, "total_tokens", None)) is not None:
        return stated
    lengths = getattr(dataset, "lengths", None)
    return None if lengths is None else int(np.sum(lengths))


def unwrap(given: Any, name: str, collate_fn: CollateFn | None) -> Data:
    """Take a DataLoader apart, and choose between its `collate_fn` and the one that is given."""
    if isinstance(given, DataLoader):
        data = _from_loader(given, name)
    else:
        data = given if isinstance(given, Data) else Data(given)
    if collate_fn is None or collate_fn is data.collate_fn:
        return data
    if not callable(collate_fn) or isinstance(collate_fn, type):
        raise UsageError(f"data_collator must be a function, or an instance of a collator's class, not {collate_fn!r}.")
    if data.collate_fn is not None:
        raise UsageError(f"{name} is a DataLoader with a collate_fn, and another data_collator is given. Keep one.")
    if collate_fn.__module__.startswith("transformers."):
        collate_fn = functools.partial(_without_texts, collate_fn)
    return replace(data, collate_fn=collate_fn)


def _without_texts(collate_fn: CollateFn, examples: list[Any]) -> Any:
    """Drop the string columns before collating, as the Trainer does: transformers' collators fail on them."""
    if isinstance(examples[0], Mapping):
        examples = [{key: value for key, value in row.items() if not isinstance(value, str)} for row in examples]
    return collate_fn(examples)


def _from_loader(loader: DataLoader[Any], name: str) -> Data:
    sampler: Any = loader.sampler
    is_plain = type(sampler) is SequentialSampler or (type(sampler) is RandomSampler and not sampler.replacement)
    if loader.batch_size is None or type(loader.batch_sampler) is not BatchSampler:
        raise UsageError(f"{name} is a DataLoader with no batch_size, or with a batch_sampler. Give it a batch_size.")
    if not isinstance(loader.dataset, IterableDataset) and not (is_plain and len(sampler) == len(loader.dataset)):  # type: ignore[arg-type]
        raise UsageError(
            f"{name} is a DataLoader with a custom sampler ({type(sampler).__name__}), which cannot be honoured: "
            "the loop orders the examples and assigns them to ranks itself. Use shuffle=True or shuffle=False."
        )
    settings = {
        "per_device_train_batch_size": loader.batch_size,
        "shuffle": type(sampler) is RandomSampler,
        "dataloader_drop_last": loader.drop_last,
    }
    if loader.num_workers:
        settings["dataloader_num_workers"] = loader.num_workers
    names = ("worker_init_fn", "prefetch_factor", "multiprocessing_context", "timeout")
    options = {name: getattr(loader, name) for name in names} if loader.num_workers else {}
    return Data(loader.dataset, None if loader.collate_fn is default_collate else loader.collate_fn, settings, options)


def digest(examples: Iterable[Any]) -> str:
    """Hash the examples' values. A list of numbers has the same hash as an array or a tensor of them."""
    hasher = xxhash.xxh3_128()
    for example in examples:
        _update_hash(hasher, example)
    return hasher.hexdigest()


def _update_hash(hasher: Any, value: Any) -> None:
    if isinstance(value, torch.Tensor):
        value = (value.detach().float() if value.is_floating_point() else value).cpu().numpy()
    if isinstance(value, Mapping):
        for key in sorted(value, key=str):
            _update_hash(hasher, str(key))
            _update_hash(hasher, value[key])
    elif isinstance(value, list | tuple) and not all(isinstance(item, int | float) for item in value):
        for item in value:
            _update_hash(hasher, item)
    elif isinstance(value, str | bytes):
        hasher.update(value if isinstance(value, bytes) else value.encode(errors="surrogatepass"))
    elif (array := np.asarray(value)).dtype.kind in "biuf":
        hasher.update(array.astype("<f4" if array.dtype.kind == "f" else "<i8").tobytes())
    hasher.update(b"\xff")

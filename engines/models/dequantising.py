"""Reads a model that was published in MXFP4, as gpt-oss is, or in FP8, as if its files held plain weights."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

from engines.errors import UsageError
from engines.models.weight_files import WeightFiles

_METHODS = ("mxfp4", "fp8")
_BLOCKS, _BLOCK_SCALES, _FP8_SCALES, _ACTIVATION_SCALE = "_blocks", "_scales", "_scale_inv", "activation_scale"
_DEFAULT_FP8_BLOCK = (128, 128)
# transformers' default takes 2 GB for its indices alone.
_MXFP4_BLOCKS_PER_CHUNK = 2**20


def drop_quantisation(config: Any, name: str) -> None:
    """Make `config` describe the dequantised model. Refuse a method that cannot be dequantised here."""
    if (stored := _quantisation(config)) and (method := stored.get("quant_method")) not in _METHODS:
        raise UsageError(
            f"{name} is stored quantised, by {method}, and cannot be trained: only MXFP4 and FP8 are dequantised on "
            "loading. Name the unquantised model."
        )
    if stored:
        for part in (config, config.get_text_config()):
            vars(part).pop("quantization_config", None)


def is_quantised(files: WeightFiles) -> bool:
    return any(len(parts) > 1 for parts in _parts(files.keys()).values())


class DequantisedFiles(WeightFiles):
    """Dequantises each weight as it is read, into the dtype of `config`, which is the one beside the files."""

    def __init__(self, files: WeightFiles, config: Any) -> None:
        super().__init__(files.paths)
        self._parts = _parts(files.keys())
        self._dtype = config.dtype or torch.bfloat16
        self._fp8_block = _quantisation(config).get("weight_block_size") or _DEFAULT_FP8_BLOCK

    def keys(self) -> list[str]:
        return list(self._parts)

    def read(self, key: str) -> Tensor:
        return self._dequantised(key, super().read)

    def read_meta(self, key: str) -> Tensor:
        first, *scales = self._parts[key]
        stored = super().read(first).to("meta")
        if first != key:
            # Each byte holds two values, and the matrices are stored transposed.
            stored = stored.flatten(-2).repeat_interleave(2, dim=-1).mT
        return stored.to(self._dtype) if scales else stored

    def read_all(self) -> Mapping[str, Tensor]:
        stored = super().read_all()
        return _LazyTensors(self.keys(), lambda key: self._dequantised(key, stored.__getitem__))

    def _dequantised(self, key: str, read: Callable[[str], Tensor]) -> Tensor:
        values, *scales = map(read, self._parts[key])
        if not scales:
            return values
        if self._parts[key][0] != key:
            return convert_moe_packed_tensors(
                values, *scales, dtype=self._dtype, rows_per_chunk=_MXFP4_BLOCKS_PER_CHUNK
            )
        return _from_fp8(key, values, scales[0], self._fp8_block).to(self._dtype)


class _LazyTensors(Mapping[str, Tensor]):
    def __init__(self, keys: list[str], read: Callable[[str], Tensor]) -> None:
        self._keys, self._read = keys, read

    def __getitem__(self, key: str) -> Tensor:
        return self._read(key)

    def __iter__(self) -> Iterator[str]:
        return iter(self._keys)

    def __len__(self) -> int:
        return len(self._keys)


def _quantisation(config: Any) -> dict[str, Any]:
    stored = getattr(config, "quantization_config", None) or getattr(
        config.get_text_config(), "quantization_config", {}
    )
    return dict(stored or {})


def _parts(keys: Sequence[str]) -> dict[str, tuple[str, ...]]:
    """Return the stored keys that make up each plain tensor: its values, then its scales if it has any."""
    parts: dict[str, tuple[str, ...]] = {key: (key,) for key in keys if not key.endswith(_ACTIVATION_SCALE)}
    for key in keys:
        if key.endswith(_BLOCKS) and (name := key.removesuffix(_BLOCKS)) + _BLOCK_SCALES in parts:
            parts[name] = parts.pop(key) + parts.pop(name + _BLOCK_SCALES)
        elif key in parts and key + _FP8_SCALES in parts:
            parts[key] += parts.pop(key + _FP8_SCALES)
    return parts


def _from_fp8(key: str, values: Tensor, scales: Tensor, block: Sequence[int]) -> Tensor:
    """Multiply each block of a matrix by its scale, or the entire matrix by its only one.

    transformers' routine guesses the block size from the shapes, and fails if the last block is short, as in DeepSeek.
    """
    if values.is_floating_point() and scales.is_floating_point():
        if all(size == 1 for size in scales.shape[-2:]):
            return values.float() * scales.float()
        (rows, columns), (height, width) = values.shape[-2:], block
        if scales.shape == (*values.shape[:-2], math.ceil(rows / height), math.ceil(columns / width)):
            spread = scales.float().repeat_interleave(height, dim=-2).repeat_interleave(width, dim=-1)
            return values.float() * spread[..., :rows, :columns]
    raise UsageError(f"{key} is stored in a variant of FP8 that cannot be dequantised. Name the unquantised model.")

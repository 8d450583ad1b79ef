"""Runs a sequence classifier on documents that are packed into one row.

A model's head expects a row for each example, and reads one state of it: the first, the last or their mean. So the
layers run on the packed row, and hooks then show the head each document as a row of that single state.
"""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from typing import Any, Literal

import torch
from torch import Tensor, nn

from engines.kernels.attention.packed import PACKED_ATTENTION, Documents
from engines.kernels.probe import documents
from engines.models import transformers_adapter
from engines.objectives.fast_paths import FastPathChecker, agrees, check_isolation

_LENGTHS = (21, 7, 7, 2)
_KNOWN_PACKAGES = ("torch.", "transformers.", "peft.", "bitsandbytes.", "engines.")


@dataclass(frozen=True)
class Packing:
    """`pooled_after` names the module of the base model whose output is pooled; "" is the base model itself.

    With `positions_follow_pad`, positions count from one past the padding token's id, as in RoBERTa.
    """

    pooled_after: str
    pooling: Literal["first", "last", "mean"]
    pad_id: int
    positions_follow_pad: bool

    def model_inputs(self, columns: Mapping[str, Sequence[Tensor]]) -> dict[str, Any]:
        """Build the packed inputs. `columns` holds each document's `input_ids` and other per-token values."""
        documents = columns["input_ids"]
        row = Documents.model_inputs([len(ids) for ids in documents])
        row |= {key: torch.cat(list(column))[None] for key, column in columns.items() if key != "attention_mask"}
        if self.positions_follow_pad and "position_ids" not in columns:
            counts = [(ids != self.pad_id).cumsum(0) * (ids != self.pad_id) for ids in documents]
            row["position_ids"] = torch.cat(counts)[None] + self.pad_id
        positions = row["cu_seq_lens_q"][:-1].long()
        if self.pooling == "last":
            # A decoder's head skips padding tokens, even those that are part of the text.
            positions += torch.stack([(torch.arange(len(ids)) * (ids != self.pad_id)).argmax() for ids in documents])
        return {"input_ids": row["input_ids"][0, positions, None], "packed_row": row | {"pooled_places": positions}}

    @contextmanager
    def applied(self, model: Any) -> Iterator[None]:
        """Install the hooks. All that they need comes with each call, so a recomputed layer gives the same result."""
        base = model.base_model
        with ExitStack() as stack:
            # transformers' FlashAttention keeps documents apart by itself.
            if "flash" not in transformers_adapter.attention_of(model):
                stack.enter_context(transformers_adapter.using_attention(model, PACKED_ATTENTION))
            stack.enter_context(base.register_forward_pre_hook(_take_packed_row, with_kwargs=True))
            pooled = base.get_submodule(self.pooled_after)
            stack.enter_context(pooled.register_forward_hook(self._pool, with_kwargs=True))
            yield

    def _pool(self, module: nn.Module, arguments: Any, keywords: dict[str, Any], output: Any) -> Any:
        states = output[0][0]
        if self.pooling == "mean":
            pooled = torch.stack([document.mean(dim=0) for document in states.split(keywords["documents"].lengths)])
        else:
            pooled = states.index_select(0, keywords["pooled_places"])
        if isinstance(output, tuple):
            return pooled[:, None], *output[1:]
        output["last_hidden_state"] = pooled[:, None]
        return output


def _take_packed_row(module: nn.Module, arguments: Any, keywords: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
    return (), {key: value for key, value in keywords.items() if key != "packed_row"} | keywords["packed_row"]


def find_packing(model: Any, checker: FastPathChecker, columns: Sequence[str]) -> Packing | str:
    """Return the packing that leaves each document's logits unchanged on the probe model, or why there is none."""
    name = type(model).__name__
    if not model.is_backend_compatible():
        return f"{name} has attention of its own, which cannot keep documents apart"
    if model.config.is_encoder_decoder:
        return f"{name} has a decoder that attends to the whole row"
    probe = checker.probe
    for kind in {type(module) for module in model.modules()} - {type(module) for module in probe.modules()}:
        if not kind.__module__.startswith(_KNOWN_PACKAGES):
            return f"the model holds a {kind.__name__}, which its config does not describe"
    texts = _texts(probe, columns)
    rows = [{key: column[number][None] for key, column in texts.items()} for number in range(len(_LENGTHS))]
    alone = torch.cat([probe(**row).logits for row in rows])
    for packing in _candidates(probe.base_model, pad_id_of(probe)):
        try:
            with packing.applied(probe):
                packed = probe(**packing.model_inputs(texts)).logits
        except (IndexError, KeyError, RuntimeError, TypeError):
            continue
        if agrees(packed, alone):
            return _check_isolation(probe, packing, texts) or replace(packing, pad_id=pad_id_of(model))
    return f"{name} gives a packed document other outputs than it gives that document alone"


def _check_isolation(probe: Any, packing: Packing, texts: Mapping[str, Sequence[Tensor]]) -> str | None:
    ids, inputs = texts["input_ids"], packing.model_inputs(texts)
    with packing.applied(probe):
        return check_isolation(probe, ids[1], [ids[0], *ids[2:]], lambda: probe(**inputs).logits[1])


def _candidates(base: Any, pad_id: int) -> Iterator[Packing]:
    follow_pad = hasattr(getattr(base, "embeddings", None), "padding_idx")
    modules = [name for name, _ in base.named_modules()]
    # Where only the first token is read, the last layer's feed-forward part need run on no other.
    last_attention = [name for name in modules if name.endswith(".attention")][-1:]
    # BERT's pooler lies inside the base model, after its encoder.
    for name in (*last_attention, *(name for name in modules if name == "encoder"), ""):
        yield Packing(name, "first", pad_id, follow_pad)
    yield Packing("", "last", pad_id, follow_pad)
    yield Packing("", "mean", pad_id, follow_pad)


def _texts(probe: Any, columns: Sequence[str]) -> dict[str, Sequence[Tensor]]:
    ids = torch.cat(documents(probe, _LENGTHS))
    # A text may hold the padding token itself: often it is the one that ends a text.
    ids[[3, _LENGTHS[0] - 1]] = pad_id_of(probe)
    known = {"input_ids": ids, "attention_mask": torch.ones_like(ids)}
    return {key: known.get(key, torch.zeros_like(ids)).split(_LENGTHS) for key in {*known, *columns}}


def pad_id_of(model: Any) -> int:
    return getattr(model.config.get_text_config(), "pad_token_id", None) or 0

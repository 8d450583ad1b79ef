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

from engines.objectives import packed_rows
from engines.objectives.fast_paths import FastPathChecker, agrees, check_isolation
from engines.objectives.packed_rows import PROBE_LENGTHS, pad_id_of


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
        row = packed_rows.packed_inputs(columns, self.pad_id, positions_follow_pad=self.positions_follow_pad)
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
            stack.enter_context(packed_rows.attention_by_document(model))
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
    if reason := packed_rows.why_unpackable(model) or packed_rows.why_unlike(model, checker.probe):
        return reason
    probe = checker.probe
    texts = packed_rows.probe_texts(probe, columns)
    rows = [{key: column[number][None] for key, column in texts.items()} for number in range(len(PROBE_LENGTHS))]
    alone = torch.cat([probe(**row).logits for row in rows])
    for packing in _candidates(probe):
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


def _candidates(probe: Any) -> Iterator[Packing]:
    pad_id, follow_pad = pad_id_of(probe), packed_rows.positions_follow_pad(probe)
    modules = [name for name, _ in probe.base_model.named_modules()]
    # Where only the first token is read, the last layer's feed-forward part need run on no other.
    last_attention = [name for name in modules if name.endswith(".attention")][-1:]
    # BERT's pooler lies inside the base model, after its encoder.
    for name in (*last_attention, *(name for name in modules if name == "encoder"), ""):
        yield Packing(name, "first", pad_id, follow_pad)
    yield Packing("", "last", pad_id, follow_pad)
    yield Packing("", "mean", pad_id, follow_pad)

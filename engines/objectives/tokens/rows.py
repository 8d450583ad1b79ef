"""Runs texts as one packed row or as padded rows, and gives the logits of chosen tokens, in the same order either way.

The other tokens are dropped as early as the model allows. Once the last layer has attended, no token affects another,
so that layer's feed-forward part and the head need run only on the tokens that the loss reads.
"""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, nullcontext
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence
from transformers.modeling_layers import GradientCheckpointingLayer

from engines.kernels.probe import seeded
from engines.objectives import packed_rows
from engines.objectives.base import logits_of
from engines.objectives.fast_paths import agrees, check_isolation
from engines.objectives.packed_rows import PROBE_LENGTHS, Columns

_POSITIONS_KEYWORD = "pooled_places"
# How a model fails that still needs the tokens which a trial has dropped.
_SHAPE_ERRORS = AssertionError, IndexError, KeyError, RuntimeError, TypeError, ValueError


@dataclass(frozen=True)
class RowFormat:
    """How texts are given to a model. It holds no model, so it can be sent to DataLoader workers."""

    pad_id: int = 0
    has_mask: bool = True
    """Whether the model takes an attention mask."""
    packed: bool = False
    positions_follow_pad: bool = False
    selects_after: str | None = None
    """The module of the base model after which only the chosen tokens go on: a child of its last layer, or "" for the
    base model itself. With None the head runs on all tokens."""

    def model_inputs(self, columns: Columns, chosen: Sequence[Tensor] | None) -> tuple[dict[str, Any], Tensor]:
        """Return the inputs, and where in the flattened rows each text's `chosen` tokens are. None chooses all."""
        lengths = [len(ids) for ids in columns["input_ids"]]
        chosen = list(map(torch.arange, lengths)) if chosen is None else chosen
        if self.packed:
            inputs = packed_rows.packed_inputs(columns, self.pad_id, positions_follow_pad=self.positions_follow_pad)
            starts = inputs["cu_seq_lens_q"][:-1].long()
        else:
            inputs = {
                key: pad_sequence(list(column), True, self.pad_id if key == "input_ids" else 0)
                for key, column in columns.items()
            }
            if self.has_mask:
                inputs["attention_mask"] = (torch.arange(max(lengths)) < torch.tensor(lengths)[:, None]).long()
            starts = torch.arange(len(lengths)) * max(lengths)
        positions = torch.cat(list(chosen)) + starts.repeat_interleave(torch.tensor([len(own) for own in chosen]))
        if self.selects_after:
            inputs[_POSITIONS_KEYWORD] = positions
        return inputs, positions

    @contextmanager
    def applied(self, model: Any) -> Iterator[None]:
        """Install the hooks. All that they need comes with each call, so a recomputed layer gives the same result."""
        with ExitStack() as stack:
            if self.packed:
                stack.enter_context(packed_rows.attention_by_document(model))
            if self.selects_after:
                layer = model.base_model.get_submodule(self.selects_after.rpartition(".")[0])
                child = model.base_model.get_submodule(self.selects_after)
                selection = _Selection()
                stack.enter_context(layer.register_forward_pre_hook(selection.take_positions, with_kwargs=True))
                stack.enter_context(child.register_forward_hook(selection.apply))
            yield

    def logits(self, model: Any, inputs: dict[str, Any], positions: Tensor) -> Tensor:
        """Return a row for each of `positions`. Call it within `applied`."""
        is_selected_here = self.selects_after == ""
        with model.base_model.register_forward_hook(_Selection(positions).apply) if is_selected_here else nullcontext():
            rows = logits_of(model(**inputs)).flatten(0, 1)
        has_other_rows = self.selects_after is None and len(rows) != len(positions)
        return rows.index_select(0, positions) if has_other_rows else rows


@dataclass
class _Selection:
    """Hooks that leave only some tokens of a module's output, as one row."""

    positions: Tensor | None = None

    def take_positions(self, layer: nn.Module, arguments: Any, keywords: dict[str, Any]) -> None:
        self.positions = keywords[_POSITIONS_KEYWORD]

    def apply(self, module: nn.Module, arguments: Any, output: Any) -> Any:
        assert self.positions is not None
        states = output if isinstance(output, Tensor) else output[0]
        selected = states.flatten(0, 1).index_select(0, self.positions)[None]
        if isinstance(output, Tensor):
            return selected
        if isinstance(output, tuple):
            return selected, *output[1:]
        output["last_hidden_state"] = selected
        return output


class RowTrial:
    """Compares formats on a probe model with each text's logits alone. `columns` are the inputs besides the ids."""

    def __init__(self, probe: Any, columns: Sequence[str]) -> None:
        self._probe = probe
        self._texts = packed_rows.probe_texts(probe, columns)
        del self._texts["attention_mask"]
        rows = [{key: column[n][None] for key, column in self._texts.items()} for n in range(len(PROBE_LENGTHS))]
        with seeded():
            self._alone = torch.cat([logits_of(probe(**row))[0] for row in rows])

    def check(self, rows: RowFormat) -> str | None:
        """Return why texts cannot share a micro-batch in this format, or None if they can."""
        rows = replace(rows, pad_id=packed_rows.pad_id_of(self._probe))
        if not agrees(self._logits(rows, None), self._alone):
            text = "packed document" if rows.packed else "padded example"
            return f"{type(self._probe).__name__} gives a {text} other outputs than it gives that text alone"
        if not rows.packed:
            return None
        ids, (inputs, positions) = self._texts["input_ids"], rows.model_inputs(self._texts, None)

        def second_text() -> Tensor:
            return rows.logits(self._probe, inputs, positions).split(PROBE_LENGTHS)[1]

        with rows.applied(self._probe):
            return check_isolation(self._probe, ids[1], [ids[0], *ids[2:]], second_text)

    def with_earliest_selection(self, rows: RowFormat) -> RowFormat:
        """Return the format that drops the tokens which are not chosen soonest, and changes no other's logits."""
        chosen = [torch.arange(1, length, 3) for length in PROBE_LENGTHS]
        expected = torch.cat(
            [logits[own] for logits, own in zip(self._alone.split(PROBE_LENGTHS), chosen, strict=True)]
        )
        # Only packed attention is known to accept the keyword that takes the positions to the last layer.
        for name in (*(self._last_layers_children() if rows.packed else ()), ""):
            candidate = replace(rows, selects_after=name)
            try:
                logits = self._logits(replace(candidate, pad_id=packed_rows.pad_id_of(self._probe)), chosen)
            except _SHAPE_ERRORS:
                continue
            if agrees(logits, expected):
                return candidate
        return rows

    def _last_layers_children(self) -> list[str]:
        """BERT adds the residual inside its `attention`, and DistilBERT before its `sa_layer_norm`."""
        modules = dict(self._probe.base_model.named_modules())
        layers = [name for name, module in modules.items() if isinstance(module, GradientCheckpointingLayer)]
        names = (f"{layer}.{child}" for layer in layers[-1:] for child in ("attention", "sa_layer_norm"))
        return [name for name in names if name in modules]

    def _logits(self, rows: RowFormat, chosen: Sequence[Tensor] | None) -> Tensor:
        with seeded(), rows.applied(self._probe):
            return rows.logits(self._probe, *rows.model_inputs(self._texts, chosen))

"""The base of the objectives that read a transformers model's outputs for each token."""

from abc import abstractmethod
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from engines.data.batch import Batch
from engines.errors import UsageError
from engines.kernels.attention.sdpa import without_cudnn
from engines.kernels.compiling import CompiledBlocks
from engines.kernels.offloading import ActivationOffload
from engines.models import transformers_adapter
from engines.objectives import packed_rows
from engines.objectives.base import Objective, fused_layers
from engines.objectives.classification.examples import keywords_of
from engines.objectives.fast_paths import FastPathChecker, is_allowed
from engines.objectives.model_errors import ModelErrors
from engines.objectives.rope import LengthDependentRope
from engines.objectives.tokens.collator import POSITIONS, TokenCollator
from engines.objectives.tokens.rows import RowFormat, RowTrial
from engines.settings import Settings


class TokenObjective(Objective):
    """Chooses the fast paths. A subclass gives its `collator`, and computes its loss from `logits`."""

    chooses_tokens = False
    """Whether the collator chooses some of the tokens, so that the others are worth dropping early."""

    def __init__(self) -> None:
        self.rows = RowFormat()
        self._keywords: dict[str, Any] = {}
        self._rope, self._errors, self._blocks = LengthDependentRope(), ModelErrors(), CompiledBlocks()

    @abstractmethod
    def collator(self, model: Any) -> TokenCollator:
        """Return the collator for this transformers model, or refuse the model. `prepare` sets the base's fields."""

    def prepare(
        self, model: nn.Module, settings: Settings, device: torch.device, *, has_collator: bool
    ) -> TokenCollator:
        inner = transformers_adapter.inner_model(model)
        if inner is None:
            raise UsageError(f"{type(model).__name__} is not one of transformers' models, which this objective needs.")
        collator = self.collator(inner)
        keywords = keywords_of(inner, only_named=True) or ()
        self._keywords = {"use_cache": False} if "use_cache" in keywords else {}
        checker = FastPathChecker(inner)
        self._rope, self._errors = checker.rope, checker.errors
        self.rows = RowFormat(packed_rows.pad_id_of(inner), has_mask="attention_mask" in keywords)
        takes_token_types = "token_type_ids" in keywords
        longest_shared = self._choose_rows(inner, checker, ["token_type_ids"] if takes_token_types else [], settings)
        self._choose_loss(inner, checker, settings)
        self.layers = checker.checked_layers(fused_layers(model, settings, has_loss_fn=False), settings.fused_layers)
        self._blocks = CompiledBlocks.of(model, settings, device)
        self.tiles = checker.tiled_mlps(model, settings, device, has_loss_fn=False)
        self.offload = ActivationOffload.of(model, settings, device)
        return replace(
            collator,
            rows=self.rows,
            takes_token_types=takes_token_types,
            vocabulary=getattr(inner.config.get_text_config(), "vocab_size", None),
            packed=self.rows.packed,
            longest_shared=longest_shared,
        )

    @contextmanager
    def active(self, model: nn.Module) -> Iterator[None]:
        with (
            self._errors.explained(),
            self.rows.applied(transformers_adapter.inner_model(model)),
            without_cudnn(),
            self._rope.applied(),
            self._layers_applied(self._blocks),
        ):
            yield

    def logits(self, model: nn.Module, batch: Batch) -> Tensor:
        """Return a row for each chosen token, text after text, in the dtype that the model computes in.

        A question answering model's row has its start logit and its end logit.
        """
        inner = transformers_adapter.inner_model(model)
        # The adapters are inside `inner`. peft's wrapper for question answering would drop token types and positions.
        return self.rows.logits(inner, self._keywords | batch.inputs, batch.extras[POSITIONS])

    def metrics(self, loss: float, predictions: Tensor | None) -> dict[str, Any]:
        return {}

    def _choose_loss(self, inner: Any, checker: FastPathChecker, settings: Settings) -> None:
        """For a subclass whose loss has a fast path to check. `rows` is set by now."""

    def _choose_rows(self, inner: Any, checker: FastPathChecker, columns: list[str], settings: Settings) -> int | None:
        """Set `rows`, and return the length above which an example needs a micro-batch of its own."""
        packed = replace(self.rows, packed=True, positions_follow_pad=packed_rows.positions_follow_pad(inner))

        def check_packing() -> str | None:
            reason = packed_rows.why_unpackable(inner) or packed_rows.why_unlike(inner, checker.probe)
            return reason or RowTrial(checker.probe, columns).check(packed)

        def check_padding(probe: Any) -> str | None:
            return RowTrial(probe, columns).check(self.rows)

        def select_early(probe: Any) -> None:
            if packed_rows.why_unlike(inner, probe) is None:
                self.rows = RowTrial(probe, columns).with_earliest_selection(self.rows)

        if is_allowed("packing", settings.packing, "examples are sorted by length and padded", check_packing):
            self.rows = packed
        longest_shared = checker.longest_shared(None if self.rows.packed else check_padding)
        if self.chooses_tokens:
            checker.run(select_early)
        return longest_shared

"""The preference objective: a loss on the log-probabilities that a causal LM gives to whole answers."""

import logging
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from engines.data.batch import Batch, Collator
from engines.data.loader import MicroBatch
from engines.distributed.mesh import Mesh
from engines.errors import UsageError
from engines.kernels.attention.ulysses import SequenceGroup
from engines.kernels.probe import LONGEST_DOCUMENT, documents, plain_inputs
from engines.models import transformers_adapter
from engines.objectives.base import Infer, LossOutput
from engines.objectives.causal_lm.collator import TokenCollator
from engines.objectives.causal_lm.objective import CausalLM
from engines.objectives.dropout import DisabledDropout
from engines.objectives.fast_paths import FastPathChecker, agrees, check_isolation, outputs_of
from engines.objectives.preference import losses
from engines.objectives.preference.collator import (
    CHOSEN,
    MISMATCHED,
    NO_CUSTOM_COLLATOR,
    REJECTED,
    PreferenceCollator,
    texts_of_examples,
)
from engines.objectives.preference.losses import Scores, StepMeans
from engines.objectives.preference.options import PreferenceOptions
from engines.optim.learning_rates import LearningRates
from engines.settings import Settings

logger = logging.getLogger(__name__)

_STEP_MEANS = "step_means"
_PROMPT_LENGTH = 7
# A short pair, and then one whose second answer ends past every window of the probe model.
_PROBE_LENGTHS = (3, 2, 1, _PROMPT_LENGTH, 5, LONGEST_DOCUMENT - _PROMPT_LENGTH)


class Preference(CausalLM):
    """It takes the fast paths of a causal LM, and also computes each prompt once for both of its answers."""

    learning_rates = LearningRates(full=1e-6, adapters=1e-5, narrow=None)
    step_columns = len(Scores._fields)
    _texts = staticmethod(texts_of_examples)

    def __init__(self, options: PreferenceOptions) -> None:
        super().__init__()
        self.options = options
        self._dropout = DisabledDropout()

    def prepare(self, model: nn.Module, settings: Settings, device: torch.device, *, has_collator: bool) -> Collator:
        if has_collator:
            raise UsageError(NO_CUSTOM_COLLATOR)
        if settings.activation_compression == "delta":
            raise UsageError("--activation_compression delta needs one text for each example. Use direct.")
        self._dropout = DisabledDropout(model if self.options.disable_dropout else None)
        return super().prepare(model, settings, device, has_collator=False)

    @contextmanager
    def active(self, model: nn.Module) -> Iterator[None]:
        with self._dropout.applied(), super().active(model):
            yield

    def begin_step(self, micro_batches: Sequence[MicroBatch], infer: Infer, mesh: Mesh) -> Sequence[MicroBatch]:
        """Give each micro-batch the step's means, for the losses that need them before a backward pass."""
        if self.options.is_unpaired:
            scored = infer(
                [replace(micro, batch=micro.batch.extras[MISMATCHED], largest_in_step=None) for micro in micro_batches]
            )
            tables = [output.predictions for micro, output in scored if micro.examples]
        elif {"sft", "orpo"} & set(self.options.loss_type):
            own = [micro.batch.labels for micro in micro_batches if micro.examples and mesh.reports_loss]
            tables = [nn.functional.pad(labels, (3, 0)) for labels in own]
        else:
            return micro_batches
        rows = torch.cat([table.cpu() for table in tables if table is not None] or [torch.empty(0, self.step_columns)])
        examples, *sums = mesh.world.sum([len(rows), *rows.sum(dim=0).tolist()])
        means = StepMeans(*map(float, StepMeans.of(Scores.of(torch.tensor([sums], dtype=torch.float64) / examples))))
        return [
            replace(micro, batch=replace(micro.batch, extras={**micro.batch.extras, _STEP_MEANS: means}))
            for micro in micro_batches
        ]

    def slice_of(self, batch: Batch, group: SequenceGroup) -> Batch:
        """The labels and the count belong to whole examples, and every rank needs them all."""
        return self._slice_of_tokens(batch, group)

    def compute_loss(self, model: nn.Module, batch: Batch) -> LossOutput:
        with self._noise_applied(batch):
            token_logps = self._token_log_probs(model, batch).double()
        logps = torch.segment_reduce(token_logps, "sum", lengths=batch.extras["span_lengths"], unsafe=True)
        rows = torch.cat([logps.view(-1, 3), batch.labels], dim=1)
        scores = Scores.of(rows)
        if not torch.is_grad_enabled():
            # An evaluation's loss needs the means of the whole set, so `metrics` computes it.
            return LossOutput(rows.new_zeros(()), batch.targets, rows)
        means = batch.extras.get(_STEP_MEANS) or StepMeans.of(scores)
        loss = losses.losses(self.options, scores, means).sum().float()
        if self.options.is_unpaired:
            # The partners were scored in another pass. Only their mean is logged.
            scores = scores._replace(rejected_logps=scores.ref_rejected_logps + means.rejected_log_ratio)
        return LossOutput(loss, batch.targets, torch.stack(scores, dim=1).detach())

    def step_metrics(self, rows: Tensor) -> dict[str, Any]:
        return losses.metrics(self.options, Scores.of(rows))

    def metrics(self, loss: float, predictions: Tensor | None) -> dict[str, Any]:
        assert predictions is not None
        scores = Scores.of(predictions)
        loss = float(losses.losses(self.options, scores, StepMeans.of(scores)).mean())
        return {"loss": loss, **self.step_metrics(predictions)}

    def metric_names(self) -> list[str]:
        good_and_bad = torch.arange(2.0)[:, None].expand(-1, self.step_columns)
        return list(self.step_metrics(good_and_bad))

    def identity(self) -> dict[str, Any]:
        options = self.options
        resolved = {"beta": options.resolved_beta, "loss_weights": list(options.weights.values())}
        return vars(options) | resolved

    def _collator(self, tokens: TokenCollator, model: nn.Module, checker: FastPathChecker) -> Collator:
        inner = transformers_adapter.inner_model(model)
        config = inner.config.get_text_config() if inner is not None else None
        if tokens.longest_shared == 0:
            raise UsageError(
                f"{type(inner).__name__} can be neither packed nor padded, so a pair's answers cannot run together."
            )
        if getattr(config, "output_router_logits", False):
            logger.warning("The model's config asks for a router loss, which is not added to a preference loss.")
        shares_prompts = tokens.packed
        if shares_prompts and (reason := checker.run(check_shared_prompt)):
            logger.warning("Each prompt is computed twice, which is slower: %s.", reason)
            shares_prompts = False
        # transformers' FlashAttention can keep documents apart, but not share a prompt.
        self._swaps_attention |= shares_prompts
        limits = getattr(config, "max_position_embeddings", None), tokens.longest_shared
        return PreferenceCollator(
            tokens.packed,
            tokens.vocabulary,
            tokens.longest_shared,
            shares_prompts=shares_prompts,
            scores_prompts="orpo" in self.options.loss_type,
            is_unpaired=self.options.is_unpaired,
            length_limits=tuple(filter(None, limits)),
            sides=(CHOSEN,) if self.options.is_unpaired else (CHOSEN, REJECTED),
        )


def check_shared_prompt(probe: Any) -> str | None:
    """Check that each answer after a shared prompt has the outputs that it has after a prompt of its own."""
    parts = documents(probe, _PROBE_LENGTHS)
    pairs = [parts[:3], parts[3:]]
    examples = [dict(zip(("prompt_ids", "chosen_ids", "rejected_ids"), pair, strict=True)) for pair in pairs]
    batch = PreferenceCollator(packed=True, shares_prompts=True).collate(examples, range(len(examples)))
    shared = []

    def last_answer() -> Tensor:
        shared.append(outputs_of(probe, {**batch.inputs, "use_cache": False})[0])
        return shared[0][-len(parts[-1]) :]

    name = type(probe).__name__
    if check_isolation(probe, torch.cat([parts[3], parts[5]]), [*parts[:3], parts[4]], last_answer):
        return f"{name} has layers that do not keep a prompt's answers apart"
    alone = []
    for prompt, *answers in pairs:
        first, second = (outputs_of(probe, plain_inputs(probe, torch.cat([prompt, answer])))[0] for answer in answers)
        alone += [first, second[len(prompt) :]]
    if not agrees(shared[0], torch.cat(alone)):
        return f"{name} gives an answer other outputs after a shared prompt than after its own"
    return None

"""Runs a case through the engines until they are warm, and keeps the trace of the next step."""

import gc
import io
import os
import tempfile
from collections.abc import Callable, Iterator, Mapping
from contextlib import redirect_stdout
from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers
from accelerate import init_empty_weights
from torch import Tensor, nn

from benchmarks.trace import cuda_adapter
from benchmarks.trace.cases import TraceCase
from benchmarks.trace.dispatch_adapter import Recorder
from benchmarks.trace.records import Trace
from engines import Callback, Settings
from engines.api import classification_task, preference_task
from engines.data import IGNORE_INDEX
from engines.distributed.world import World
from engines.kernels import trials
from engines.models.adapters.lora import Lora
from engines.models.adapters.source import Adapted
from engines.models.formats import TransformersFormat
from engines.models.source import ModelHandle, ModelSource
from engines.objectives.base import Objective
from engines.objectives.causal_lm.objective import CausalLM
from engines.objectives.masked_lm.masking import Masking
from engines.objectives.masked_lm.objective import MaskedLM
from engines.objectives.preference.options import PreferenceOptions
from engines.objectives.question_answering.objective import QuestionAnswering
from engines.objectives.reward import Reward
from engines.objectives.seq2seq.objective import Seq2Seq
from engines.objectives.tagging.objective import Tagging
from engines.trainer.fit import fit
from engines.trainer.task import Task

ChangeModel = Callable[[nn.Module], object]

# The first step makes the optimizer's state and shows ZeRO-3 what to prefetch. DeepSpeed's timer starts after two.
_TRACED_STEP = 3
_HEADS = {
    **dict.fromkeys(("clm", "dpo"), "CausalLM"),
    **dict.fromkeys(("classify", "reward"), "SequenceClassification"),
    "tag": "TokenClassification",
    "qa": "QuestionAnswering",
    "mlm": "MaskedLM",
    "seq2seq": "Seq2SeqLM",
}


def trace_step(case: TraceCase, change_model: ChangeModel | None = None) -> Trace:
    """This leaves the process with a fake GPU."""
    recorder = Recorder()
    cuda_adapter.install(recorder, case.ranks)
    # A kernel's trial needs values.
    vars(trials)["_passes"] = lambda *_: True
    os.environ.update(RANK="0", LOCAL_RANK="0", WORLD_SIZE=str(case.ranks))
    world = _IdenticalRanks(torch.device("cuda", 0), size=case.ranks)
    with tempfile.TemporaryDirectory(prefix="trace-") as folder, redirect_stdout(io.StringIO()), recorder:
        settings = Settings(output_dir=folder, shuffle=False, **case.settings())
        try:
            fit(_task(case, recorder, change_model), settings, world)
        except _Traced as done:
            return done.trace
    raise RuntimeError("the run ended before the step that is traced")


def config_of(case: TraceCase) -> Any:
    labels = {"num_labels": 1 if case.job == "reward" else 2, "pad_token_id": 0} if case.is_classifier else {}
    return transformers.AutoConfig.for_model(**case.config, **labels)


def _task(case: TraceCase, recorder: Recorder, change_model: ChangeModel | None) -> Task:
    source: ModelSource = _Weightless(case, change_model)
    if case.has_adapters:
        source = Adapted(source, Lora(r=16, lora_alpha=16), 4 if case.qlora else None)
    # Before the traced step, the examples are so short that they fit in one micro-batch, which saves time. But ZeRO-3
    # prefetches for a tiled step only after another. The traced step is followed by others, as most are.
    may_tile = case.settings()["gradient_checkpointing"] and (case.deepspeed or "").startswith("zero3")
    by_step = [case.shortest, case.length if may_tile else case.shortest, *[case.length] * _TRACED_STEP]
    lengths = np.repeat(by_step, case.settings()["global_batch_size"])
    examples = [_example(case.job, length, number) for number, length in enumerate(lengths)]
    callbacks = [_Stopper(recorder)]
    if case.job == "classify":
        return classification_task(source, examples, None, callbacks=callbacks)
    if case.job == "dpo":
        return preference_task(source, examples, PreferenceOptions(), None, callbacks=callbacks)
    return Task(source, _objective(case), examples, callbacks=callbacks)


def _objective(case: TraceCase) -> Objective:
    if case.job == "tag":
        return Tagging(["O", "B-NAME"])
    if case.job == "qa":
        return QuestionAnswering(max_answer_length=30)
    if case.job == "mlm":
        return MaskedLM(Masking(mask_id=4, is_ordinary=np.ones(case.config["vocab_size"], bool), probability=0.15))
    if case.job == "seq2seq":
        return Seq2Seq()
    return Reward() if case.job == "reward" else CausalLM()


def _example(job: str, length: int, number: int) -> dict[str, Any]:
    ids = np.full(length, 5)
    if job == "seq2seq":
        # Neighbours differ a little on each side, so that attention has padding to mask, as it has on real data.
        target = length // 4 + number % 3
        return {"input_ids": ids[target:], "labels": ids[:target]}
    if job == "tag":
        return {"input_ids": ids, "labels": np.resize([0, 1, 0, IGNORE_INDEX], length)}
    if job == "qa":
        positions = dict.fromkeys(("start_positions", "end_positions", "null_position"), 0)
        return {"input_ids": ids, "context_range": (1, length), **positions}
    if job == "dpo":
        return {"prompt_ids": ids[::2], "chosen_ids": ids[::4], "rejected_ids": ids[::4]}
    if job == "reward":
        return {"chosen_ids": ids[::2], "rejected_ids": ids[::2]}
    return {"input_ids": ids, **({"labels": 0} if job == "classify" else {})}


class _Traced(BaseException):
    """Ends the run before it saves. The engines would take an `Exception` for a failure."""

    def __init__(self, trace: Trace) -> None:
        self.trace = trace


class _Stopper(Callback):
    """A trace runs from one step's `on_step` to the next one's, so it holds all that the loop does between steps."""

    def __init__(self, recorder: Recorder) -> None:
        self._recorder = recorder

    def on_step(self, record: Mapping[str, Any], model: nn.Module) -> None:
        if record.get("skipped"):
            raise RuntimeError("the step was skipped, so its trace has no update")
        gc.collect()
        trace = self._recorder.restart()
        if record["step"] == _TRACED_STEP:
            # ZeRO-3 leaves a parameter empty.
            sizes = [(getattr(p, "ds_numel", p.numel()), p.requires_grad) for p in model.parameters()]
            trace.parameters = sum(size for size, _ in sizes)
            trace.trainable = sum(size for size, trains in sizes if trains)
            raise _Traced(trace)


class _IdenticalRanks(World):
    """Nothing comes back from the other ranks, so they are assumed to send the same values as this one."""

    def gather_vectors(self, vector: Tensor) -> list[Tensor]:
        super().gather_vectors(vector)
        return [vector] * self.size


class _Weightless(ModelSource, ModelHandle):
    def __init__(self, case: TraceCase, change_model: ChangeModel | None) -> None:
        auto = getattr(transformers, f"AutoModelFor{_HEADS[case.job]}")
        with init_empty_weights(include_buffers=False):
            model = auto.from_config(config_of(case), dtype=torch.float32)
        model.tie_weights()
        if change_model is not None:
            change_model(model)
        ModelHandle.__init__(self, model, TransformersFormat(model), torch.bfloat16)
        # A quantised layer allocates nothing until it is given its weight.
        self._shapes = {name: parameter.shape for name, parameter in model.named_parameters() if case.qlora}

    def handle(self, seed: int) -> ModelHandle:
        return self

    def tensors(self, world: World) -> Iterator[tuple[str, Tensor]]:
        return ((name, torch.zeros((), dtype=self.dtype).expand(shape)) for name, shape in self._shapes.items())

    def release(self, trained: Mapping[str, Tensor] | None, folder: Path | None) -> Callable[[], nn.Module]:
        return lambda: self.model

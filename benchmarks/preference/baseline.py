"""TRL's SFTTrainer and DPOTrainer, with fp32 master weights and fused AdamW."""

import time
from contextlib import nullcontext
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from benchmarks.preference.clock import Clock
from benchmarks.preference.trl_adapter import scoring_only_answers
from benchmarks.preference.work import BETA, DPO_LEARNING_RATE, MAX_LENGTH, SFT_LEARNING_RATE, Run, Work


@dataclass(frozen=True)
class TrlSettings:
    """The settings that may change TRL's speed. The defaults are where tuning starts, and need the least memory."""

    micro_batch_size: int = 1
    attention: Literal["sdpa", "eager"] = "sdpa"
    pad_to_multiple_of: int | None = None
    reference: Literal["precomputed", "bfloat16", "float32"] = "precomputed"
    """With a dtype, the reference is a second model whose weights have it."""
    scores_only_answers: bool = False
    """Not a setting of TRL's, but a patch: see `trl_adapter.py`."""

    def __str__(self) -> str:
        parts = [f"{self.micro_batch_size} per micro-batch", self.attention, f"{self.reference} reference"]
        if self.pad_to_multiple_of:
            parts.append(f"padded to a multiple of {self.pad_to_multiple_of}")
        if self.scores_only_answers:
            parts.append("patched to score only answers")
        return f"TRL, {', '.join(parts)}"


def sft(work: Work, folder: Path, settings: TrlSettings) -> Path:
    """Returns the trained model's folder. It is saved in the base model's dtype, as ds-finetune saves it."""
    import datasets
    import transformers
    import trl

    output = folder / "sft"
    config = trl.SFTConfig(output, learning_rate=SFT_LEARNING_RATE, **_arguments(work, settings))
    rows = datasets.Dataset.from_list(work.demonstrations())
    trainer = trl.SFTTrainer(_model(work, settings), config, train_dataset=rows)
    trainer.train()
    trainer.model.to(transformers.AutoConfig.from_pretrained(work.model).dtype)
    trainer.save_model()
    return output


def dpo(work: Work, folder: Path, settings: TrlSettings) -> Run:
    import transformers

    from engines.system.memory import peak_memory_bytes

    clock, step_ends = Clock(), []

    class StepEnds(transformers.TrainerCallback):
        def on_step_end(self, *_: Any, **__: Any) -> None:
            step_ends.append(time.time())

    # The trainer's constructor is where it may precompute the reference.
    with clock.waiting_for_a_forward_pass(), scoring_only_answers() if settings.scores_only_answers else nullcontext():
        trainer = _dpo_trainer(work, folder, settings)
        assert len(trainer.train_dataset) == len(work.pairs), "TRL left out some pairs"
        trainer.add_callback(StepEnds())
        trainer.train()
        evaluation = trainer.evaluate() if work.held_out else {}
    steps = [line for line in trainer.state.log_history if "loss" in line]
    held_out = {name.removeprefix("eval_"): value for name, value in evaluation.items()}
    return Run(clock.started, step_ends[-1], peak_memory_bytes(trainer.model.device), steps, held_out)


def _dpo_trainer(work: Work, folder: Path, settings: TrlSettings) -> Any:
    import datasets
    import trl

    is_precomputed = settings.reference == "precomputed"
    config = trl.DPOConfig(
        folder / "dpo",
        beta=BETA,
        learning_rate=DPO_LEARNING_RATE,
        precompute_ref_log_probs=is_precomputed,
        **_arguments(work, settings),
    )
    return trl.DPOTrainer(
        _model(work, settings),
        None if is_precomputed else _model(work, settings, dtype=settings.reference),
        config,
        train_dataset=datasets.Dataset.from_list(list(work.pairs)),
        eval_dataset=datasets.Dataset.from_list(list(work.held_out)) if work.held_out else None,
    )


def _model(work: Work, settings: TrlSettings, dtype: str = "float32") -> Any:
    import transformers

    return transformers.AutoModelForCausalLM.from_pretrained(
        work.model, dtype=dtype, attn_implementation=settings.attention, use_cache=False
    )


def _arguments(work: Work, settings: TrlSettings) -> dict[str, Any]:
    assert work.batch_size % settings.micro_batch_size == 0
    return {
        "per_device_train_batch_size": settings.micro_batch_size,
        "gradient_accumulation_steps": work.batch_size // settings.micro_batch_size,
        # TRL logs a mean of the batches' means, which is the mean over the pairs only if the batches are equal.
        "per_device_eval_batch_size": 1,
        "pad_to_multiple_of": settings.pad_to_multiple_of,
        "max_length": MAX_LENGTH,
        "num_train_epochs": 1,
        "lr_scheduler_type": "constant",
        "optim": "adamw_torch_fused",
        "bf16": work.bf16,
        "gradient_checkpointing": False,
        "train_sampling_strategy": "sequential",
        "logging_steps": 1,
        "save_strategy": "no",
        "report_to": "none",
        "use_cpu": True,
    }

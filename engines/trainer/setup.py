"""Resolves and checks all that a run needs before any weight is loaded."""

import logging
import math
from collections.abc import Mapping
from typing import Any

import torch
from torch import nn

from engines.backends.strategy import Strategy
from engines.checkpoint import stand_in
from engines.checkpoint.resuming import Restorer
from engines.checkpoint.state import BestModelRule, TrainState
from engines.config import precision
from engines.config.run_config import RunConfig
from engines.data.dataset import Data, digest
from engines.data.loader import Loader
from engines.data.sampler import Position, Sampler
from engines.errors import UsageError
from engines.models import multimodal, transformers_adapter
from engines.models.loading import handle_of
from engines.models.source import EarlierRun, enable_activation_checkpointing, freeze_embeddings, freeze_towers
from engines.objectives.generation.metrics import GENERATED_METRICS
from engines.objectives.preference.data import PreferenceData
from engines.optim import kinds, schedules
from engines.optim.optimizers import beyond_settings
from engines.reporting import trackers
from engines.reporting.sources import describe_sources
from engines.settings import origin_of
from engines.storage.run_folder import RunFolder
from engines.trainer.changes import BEST_RULE, OPTIONAL_SETTINGS, VALIDATION_DATA, Change, between
from engines.trainer.earlier_run import find_earlier_run
from engines.trainer.task import Task, evaluation_loaders, part_losses
from engines.trainer.training_data import training_data

logger = logging.getLogger(__name__)

_BASE_WEIGHTS = "the base model's weights"

_IDENTITY_SETTINGS = (
    "seed",
    "shuffle",
    "dataloader_drop_last",
    "max_steps",
    "learning_rate",
    "lr_scheduler_type",
    "warmup_steps",
    "warmup_ratio",
    "warmup_lr_init",
    "min_lr",
    "optim",
    "weight_decay",
    "adam_beta1",
    "adam_beta2",
    "adam_epsilon",
    "max_grad_norm",
    "early_stopping_patience",
    "early_stopping_threshold",
)
_MAX_CHECKPOINT_FILES = 100_000
_EXAMPLES_SEARCHED_FOR_MEDIA = 64


class Setup:
    """The model without its weights, the loaders, and the run's identity. The constructor is collective."""

    def __init__(self, task: Task, strategy: Strategy, train: Data, run_config: RunConfig, run: RunFolder) -> None:
        self.task, self.strategy, self.train, self.run_config = task, strategy, train, run_config
        self.restorer = Restorer(run, strategy.remote_side)
        settings, world = run_config.settings, run_config.world
        earlier = find_earlier_run(run, settings.resume_from_checkpoint)
        with world.together():
            evals, tests = task.evaluation_sets()
            self.best_rule = BestModelRule.of(settings)
            self.handle = handle_of(task.model, settings.seed, earlier)
            model = self.handle.model
            self._towers = self._freeze_towers_on_text(earlier)
            if settings.freeze_embeddings:
                freeze_embeddings(self.handle)
            if settings.gradient_checkpointing:
                enable_activation_checkpointing(model)
            strategy.prepare_model(self.handle, run_config)
            if not any(parameter.requires_grad for parameter in model.parameters()):
                raise UsageError("no parameter of the model has requires_grad set, so there is nothing to train.")
            has_collator = any(data.collate_fn for data in (train, *evals.values(), *tests.values()))
            self.collator = task.objective.prepare(model, settings, world.device, has_collator=has_collator)
            if task.objective.generation is not None:
                task.objective.generation.check(model, evals | tests)
            self._check_settings(evals)
            self._check_shard_size()
            self.eval_loaders = evaluation_loaders(evals, self.collator, run_config, strategy)
            self.test_loaders = evaluation_loaders(tests, self.collator, run_config, strategy)
            self.data = training_data(train, run_config)
        # A checkpoint may yet change the global batch size, on which nothing that is decided here depends.
        loader = self.loader(self.data.sampler(run_config.global_batch_size()))
        self.make_backend = strategy.backend_factory(self.handle, run_config, loader)
        self.layout = strategy.layout(run_config)
        with world.together():
            self._identity = self._describe(evals)
            self._unrecorded = self.handle.unrecorded_identity(earlier) if earlier else {}
            # Read now: the base model's files may be gone by the time of a save.
            self.base_model = self.handle.reference()
            if saved := stand_in.manifest_of(self.base_model.get("name_or_path"), settings):
                self.handle.stand_in_for(saved.base_model)
                self.base_model, self._identity[_BASE_WEIGHTS] = saved.base_model, saved.identity.get(_BASE_WEIGHTS)
        # The ranks of one replica must also divide a step into the same micro-batches.
        limits = {"the size of a micro-batch": repr(loader.limits)} if run_config.mesh.dp_size < world.size else {}
        first, *others = world.gather(self._identity | limits)
        for rank, theirs in enumerate(others, start=1):
            if differing := [key for key, value in first.items() if theirs.get(key) != value]:
                raise UsageError(
                    f"{differing[0]} is not the same on rank {rank} as on rank 0. Give all ranks the same."
                )

    def sampler(self, batch_size: int) -> Sampler:
        sampler = self.data.sampler(batch_size)
        if not sampler.steps_per_epoch:
            raise UsageError(
                f"a step has {batch_size} examples and short steps are dropped, but there are {sampler.size}."
            )
        return sampler

    def loader(self, sampler: Sampler) -> Loader:
        collator = self.collator
        limits = self.run_config.limits(packed=collator.packed, has_tokens=collator.has_tokens, stacks=collator.stacks)
        limits = self.strategy.micro_batch_limits(limits, self.run_config)
        return self.data.loader(sampler, collator, limits, self.strategy.pins_examples(self.run_config.settings))

    def total_steps(self, sampler: Sampler, step: int, position: Position) -> int:
        settings = self.run_config.settings
        if settings.max_steps > 0:
            return settings.max_steps
        return step + sampler.steps_until(settings.num_train_epochs, position)

    def identity(self, sampler: Sampler) -> dict[str, Any]:
        """All that decides the result. The keys are stored in checkpoints, so they must not be reworded."""
        return {"global_batch_size": sampler.batch_size, **self._identity}

    def changes_since(self, recorded: Mapping[str, Any], sampler: Sampler) -> dict[str, Change]:
        """How this run differs from the one that it resumes, whose identity is `recorded`."""
        return between({**self._unrecorded, **recorded}, self.identity(sampler))

    def announce(self, sampler: Sampler, state: TrainState) -> None:
        """Log what is about to be trained, and warn of settings that may be a mistake."""
        run_config, settings, device = self.run_config, self.run_config.settings, self.run_config.world.device
        mean_tokens = self.data.mean_tokens() if self.collator.has_tokens else None
        examples = min(sampler.batch_size, sampler.size)
        tokens = "" if mean_tokens is None else f" (about {round(mean_tokens * examples):,} tokens)"
        logger.info(
            "Training on %s with %s, in %s%s: %s, %d a step%s, %s steps.",
            "the CPU" if device.type == "cpu" else torch.cuda.get_device_properties(device).name,
            self.layout,
            precision.NAMES[run_config.dtype],
            ", packed" if self.collator.packed else "",
            self.data.describe_size(),
            examples,
            tokens,
            f"{state.total_steps:,}",
        )
        end = sampler.advanced(state.position, state.total_steps - state.step)
        for line in describe_sources(self.data.planned_sources(sampler, end), is_planned=True):
            logger.info("  %s", line)
        epochs = sampler.epochs_at(state.position), sampler.epochs_at(end)
        self.strategy.announce(settings, *epochs, is_resumed=state.step > 0)
        if self.task.optimizer is None:
            offloads = run_config.deepspeed.offloads if run_config.deepspeed else []
            kinds.announce(settings.optim, is_on_host=device.type == "cpu" or "offload_optimizer" in offloads)
        schedules.warn_of_cut_decay(settings, state.total_steps)
        per_device = settings.per_device_train_batch_size
        is_like_a_packed_recipe = per_device is not None and (settings.packing or per_device == 1)
        packs_examples = self.collator.packed and not self.data.holds_blocks()
        if packs_examples and settings.global_batch_size is None and is_like_a_packed_recipe:
            logger.warning(
                "A step has %d examples%s. Batch sizes here count examples, where TRL and Axolotl count packed rows: "
                "if these flags come from such a recipe, set a larger --global_batch_size in their place.",
                examples,
                tokens,
            )

    def _freeze_towers_on_text(self, earlier: EarlierRun | None) -> dict[str, bool]:
        """Freeze a multimodal model's towers if the data is only text, or if the run that is resumed froze them.

        Returns what that adds to the identity.
        """
        inner = transformers_adapter.inner_model(self.handle.model)
        if inner is None or not multimodal.is_multimodal(inner.config):
            return {}
        are_frozen = self._is_text() if earlier is None else earlier.identity.get(multimodal.FROZEN_TOWERS, False)
        if are_frozen:
            freeze_towers(self.handle)
        return {multimodal.FROZEN_TOWERS: are_frozen}

    def _is_text(self) -> bool:
        """Judged by examples from all through the data. A caller's collator may load images that examples only name."""
        data, seed = self.train, self.run_config.settings.seed
        indices = range(0, len(data), math.ceil(len(data) / _EXAMPLES_SEARCHED_FOR_MEDIA))
        return all(
            multimodal.is_text(example) and (data.collate_fn is None or multimodal.is_text(data.collate_fn([example])))
            for example in (data.read(index, seed, epoch=0) for index in indices)
        )

    def _check_settings(self, evals: Mapping[str, Data]) -> None:
        settings, task = self.run_config.settings, self.task
        self.run_config.global_batch_size()
        if task.optimizer is None and task.scheduler is None:
            task.make_schedule(task.make_optimizer(nn.Linear(1, 1), self.run_config), self.run_config, total_steps=1)
        trackers.check_installed(settings)
        for name in ("eval_steps", "eval_on_start"):
            if not evals and getattr(settings, name):
                logger.warning("%s is set, but there is no validation data.", origin_of(settings, name))
        if settings.neftune_noise_alpha and task.objective.noise is None:
            raise UsageError(
                "--neftune_noise_alpha is only for clm, dpo and seq2seq, with a model that has get_input_embeddings. "
                "Leave it out."
            )
        if self.best_rule is None:
            return
        if not evals:
            raise UsageError("keeping the best model and stopping early need validation data, and there is none.")
        generated = [] if task.objective.generation is None else task.objective.generation.metric_names()
        known = [
            f"{prefix}_{name}" for prefix in evals for name in ("loss", *task.objective.metric_names(), *generated)
        ]
        known += part_losses(evals)
        if self.best_rule.metric in known:
            return
        # The names of a caller's metrics are known only after an evaluation.
        if task.objective.custom_metrics is None:
            needs_generation = not generated and self.best_rule.metric.endswith(GENERATED_METRICS)
            raise UsageError(
                f"--metric_for_best_model: there is no {self.best_rule.metric}, only {', '.join(known)}."
                + (" The metrics of generated text need --predict_with_generate." if needs_generation else "")
            )
        if settings.greater_is_better is None:
            logger.info(
                "Going by its name, the best model has the %s %s. Set greater_is_better if that is wrong.",
                "highest" if self.best_rule.sign > 0 else "lowest",
                self.best_rule.metric,
            )

    def _check_shard_size(self) -> None:
        """Optimizer state is sliced to fit the files, however small they are. Adam's has 8 bytes for each weight."""
        megabytes = self.run_config.settings.max_shard_megabytes
        state_bytes = 8 * sum(each.numel() for each in self.handle.model.parameters() if each.requires_grad)
        if (files := round(state_bytes / (megabytes * 1e6))) > _MAX_CHECKPOINT_FILES:
            raise UsageError(
                f"--max_shard_megabytes {megabytes:g} would make {files:,} files of each checkpoint, and the limit is "
                f"{_MAX_CHECKPOINT_FILES:,}. Pass a larger size."
            )

    def _reference_identity(self) -> dict[str, str | None]:
        if not isinstance(self.train, PreferenceData):
            return {}
        reference = self.task.reference_model
        return {"ref_model_name_or_path": reference.name if reference else None}

    def _describe(self, evals: Mapping[str, Data]) -> dict[str, Any]:
        settings, rule = self.run_config.settings, self.best_rule
        validation = [f"{len(data)} {data.fingerprint()}" for data in evals.values()]
        return {
            **self.data.identity,
            **self.handle.identity(),
            **self._towers,
            **self.task.objective.identity(),
            **self._reference_identity(),
            **self.strategy.identity(),
            **{name: getattr(settings, name) for name in _IDENTITY_SETTINGS},
            **{name: getattr(settings, name) for name in OPTIONAL_SETTINGS if getattr(settings, name)},
            "num_train_epochs": None if settings.max_steps > 0 else settings.num_train_epochs,
            "the DeepSpeed config's optimizer": beyond_settings(self.run_config.json_block("optimizer"), settings),
            "the DeepSpeed config's scheduler": self.run_config.json_block("scheduler"),
            # Only a best model depends on the validation data.
            **({VALIDATION_DATA: digest(validation), BEST_RULE: [rule.metric, rule.sign]} if rule else {}),
        }

"""The sequence-to-sequence job's data, model and objective, from its flags."""

import copy
import logging
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from engines.data.parts import Parts
from engines.errors import UsageError
from engines.models.source import ModelSource
from engines.objectives.generation.evaluation import Generation
from engines.objectives.seq2seq.objective import Seq2Seq
from engines.storage.run_folder import GENERATED_FILE
from finetune.inputs.seq2seq.encoding import is_multilingual, set_languages
from finetune.inputs.seq2seq.examples import MaxLengths, Seq2SeqDataset, split_loader
from finetune.inputs.seq2seq.options import Seq2SeqDataOptions
from finetune.inputs.sources import all_sources
from finetune.inputs.tokenising.splits import Examples, SplitLoader
from finetune.jobs.saved_predictions import check_can_predict, save_predictions
from finetune.jobs.seq2seq.flags import Seq2SeqJob
from finetune.modeling.adapters import added_token_ids, with_adapters
from finetune.modeling.loading import load_config, load_tokenizer
from finetune.modeling.seq2seq import SourceFormat, check_seq2seq, first_token_settings, is_seq2seq, seq2seq_source

logger = logging.getLogger(__name__)


def handles(name: str, config: Any) -> bool:
    return is_seq2seq(config)


def load(job: Seq2SeqJob) -> tuple[Any, Any]:
    """Return the model's config and its tokenizer."""
    config = load_config(job.model)
    check_seq2seq(job.model, config)
    return config, load_tokenizer(job.model)


def objective_for(job: Seq2SeqJob, config: Any, tokenizer: Any) -> Seq2Seq:
    objective = Seq2Seq(job.label_smoothing_factor)
    length = job.generation.generation_max_length or job.data.max_target_length
    objective.generation = Generation.of(
        replace(job.generation, generation_max_length=length),
        job.training,
        tokenizer,
        split=lambda example: (example["input_ids"], example["reference"]),
        metrics=("rouge", "bleu", "chrf"),
    )
    languages = {source.options.languages[1] for source in all_sources(_data_options(job, config))}
    if objective.generation is not None and is_multilingual(tokenizer) and len(languages) > 1:
        raise UsageError(
            "--predict_with_generate writes in one language, and the sources have several values of target_lang. Leave "
            "it out, and score each language afterwards, in a run with --do_train false."
        )
    return objective


def examples_for(job: Seq2SeqJob, config: Any, tokenizer: Any) -> Examples[Seq2SeqDataset]:
    train, validation, test = _loader(job, config, tokenizer).for_training(job.training.seed)
    check_can_predict(job.do_predict, test, command="generate")
    _announce_prefix(job, config)
    return Examples(train, validation, test, stop_token_ids=(), max_length=max_lengths(job, config).source)


def evaluation_sets_for(job: Seq2SeqJob, config: Any, tokenizer: Any) -> tuple[Seq2SeqDataset | Parts | None, ...]:
    """Return the validation and test sets of a run that does not train."""
    validation, test = _loader(job, config, tokenizer).for_scoring(job.training.seed)
    check_can_predict(job.do_predict, test, command="generate")
    _announce_prefix(job, config)
    return validation, test


def max_lengths(job: Seq2SeqJob, config: Any) -> MaxLengths:
    return MaxLengths.of(_data_options(job, config).max_length, job.data.max_target_length, config)


def source_for(job: Seq2SeqJob, config: Any, tokenizer: Any) -> ModelSource:
    """Return the model without new adapters. It records what all the sources of a mixture have in common."""
    options = _data_options(job, config)
    sources = [source.options for source in all_sources(options)]
    own, *others = ((each.source_prefix, *each.languages, each.source_column) for each in (options, *sources))
    shared = (values[0] if len(set(values)) == 1 else given for given, *values in zip(own, *others, strict=True))
    prefix, source_lang, target_lang, column = shared
    config = copy.deepcopy(config)
    SourceFormat(prefix, source_lang, target_lang, column, options.max_length).write_to(config)
    if is_multilingual(tokenizer):
        # Where a mixture's sources differ, the tokenizer still has the languages of one of them.
        set_languages(tokenizer, source_lang or tokenizer.src_lang, target_lang or tokenizer.tgt_lang)
    return seq2seq_source(job.model, config, tokenizer, first_token_settings(tokenizer, job.forced_bos_token))


def model_for(job: Seq2SeqJob, config: Any, tokenizer: Any) -> ModelSource:
    source = source_for(job, config, tokenizer)
    return with_adapters(source, job.adapters, token_ids=added_token_ids(job.model, tokenizer))


def save_generated(job: Seq2SeqJob, objective: Seq2Seq, test: Any, folder: Path) -> None:
    """Collective. Write what was generated for the test set, if anything: a line for each example."""
    if objective.generation is not None and test is not None:
        lines = "".join(f"{' '.join(answer.splitlines())}\n" for answer in objective.generation.latest_answers)
        save_predictions(folder / GENERATED_FILE, lines or None, job.training)


def source_and_target(example: Mapping[str, Any]) -> tuple[list[int], list[int]]:
    return example["input_ids"].tolist(), example["labels"].tolist()


def _loader(job: Seq2SeqJob, config: Any, tokenizer: Any) -> SplitLoader[Seq2SeqDataOptions, Seq2SeqDataset]:
    return split_loader(_data_options(job, config), tokenizer, max_lengths(job, config), job.model.cache_dir)


def _data_options(job: Seq2SeqJob, config: Any) -> Seq2SeqDataOptions:
    """A model that this job fine-tuned keeps its prefix, languages and length, unless the flags give others."""
    data = job.data
    source_lang, target_lang = data.languages
    given = {"source_lang": source_lang, "target_lang": target_lang}
    given |= {name: getattr(data, name) for name in ("source_prefix", "max_length")}
    kept = SourceFormat.recorded_in(config).overridden_by(given)
    return replace(data, **{name: getattr(kept, name) for name in given})


def _announce_prefix(job: Seq2SeqJob, config: Any) -> None:
    if job.data.source_prefix is None and (recorded := SourceFormat.recorded_in(config).source_prefix):
        logger.info('Each source starts with "%s", as when the model was fine-tuned. See --source_prefix.', recorded)
    # The first T5 models list their tasks' prefixes in their configs. T5 1.1 and mT5 were trained with none.
    tasks = getattr(config, "task_specific_params", None) or {}
    prefixes = [task["prefix"] for task in tasks.values() if isinstance(task, dict) and task.get("prefix", "").strip()]
    sources = all_sources(_data_options(job, config))
    if prefixes and all(source.options.source_prefix is None for source in sources):
        logger.warning(
            'The model was trained with a prefix for each task, such as "%s", and there is no --source_prefix. To go '
            'without one, pass --source_prefix "".',
            prefixes[0],
        )

"""`finetune inspect qa` and `finetune prepare qa`: the job's windows, without training."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from engines.options import option
from engines.system.terminal import printable
from finetune.console.tokens import shown_tokens
from finetune.inputs.rows import counted
from finetune.jobs.qa.flags import QaJob

if TYPE_CHECKING:
    from finetune.inputs.qa.examples import QaDataset
    from finetune.inputs.tokenising.splits import Examples


@dataclass(frozen=True, kw_only=True)
class QaInspection(QaJob):
    """Show the windows that the job would train on, with their answers in place. No weights are loaded."""

    examples = "finetune inspect qa --model_name_or_path google-bert/bert-base-uncased --train_file train-v1.1.json"
    common_flags = ("model_name_or_path", "train_file", "max_length", "doc_stride", "show", "json")

    json: bool = option(False, "Print the token ids and positions as JSON, one line per window.", group="inspect")
    show: int = option(3, "How many windows to show.", group="inspect", at_least=0)


def main(argv: Sequence[str]) -> None:
    job = QaInspection.parse(argv, "finetune inspect qa")
    config, tokenizer, examples = _load(job)
    from finetune.jobs.source_inspection import first_examples, json_lines, source_table

    if job.json:
        for line in json_lines(examples.train):
            print(line)
        return
    for title, example in first_examples(examples.train, job.show):
        print(f"{printable(title)}, {_shown(example, tokenizer)}\n")
    lines = [*_description(job, config, tokenizer, examples), *source_table(examples.train, job.training)]
    print(printable("\n".join(lines)))


def prepare(argv: Sequence[str]) -> None:
    *_, examples = _load(QaJob.parse(argv, "finetune prepare qa"))
    for name, dataset in examples.by_source().items():
        print(printable(f"{name}: {_size([dataset])}, cached in {dataset.table.folder}"))


def _load(job: QaJob) -> tuple[Any, Any, "Examples[QaDataset]"]:
    # These take seconds to import, which `--help` and a mistyped flag should not wait for.
    from finetune.jobs.qa.setup import examples_for
    from finetune.modeling.loading import load_config, load_tokenizer

    config, tokenizer = load_config(job.model), load_tokenizer(job.model)
    return config, tokenizer, examples_for(job, config, tokenizer)


def _shown(example: Mapping[str, Any], tokenizer: Any) -> str:
    ids, start, stop = example["input_ids"].tolist(), example["start_positions"], example["end_positions"] + 1
    if start == example["null_position"]:
        return f"which holds no answer:\n{shown_tokens(ids, tokenizer, is_trained=False)}"
    parts = ((ids[:start], False), (ids[start:stop], True), (ids[stop:], False))
    text = " ".join(shown_tokens(part, tokenizer, is_trained=is_answer).strip() for part, is_answer in parts)
    return f"with the answer in [[double brackets]]:\n{text}"


def _description(job: QaJob, config: Any, tokenizer: Any, examples: "Examples[QaDataset]") -> Iterator[str]:
    import numpy as np

    from finetune.console.histogram import length_histogram
    from finetune.inputs.chat.report import percentage
    from finetune.inputs.mixing import members
    from finetune.inputs.tokenising.splits import summed_notes
    from finetune.jobs.qa import setup
    from finetune.jobs.source_inspection import part_lines

    sources = members(examples.train)
    answers = np.concatenate([source.answer_lengths() for source in sources])
    windows = np.concatenate([np.diff(source.question_bounds) for source in sources])

    def share(is_counted: np.ndarray) -> str:
        count = int(is_counted.sum())
        return f"{count:,} of {counted(len(answers), 'question')} ({percentage(count, len(answers))})"

    yield f"Shape: {', '.join(summed_notes(examples.train)['shapes'])}"
    for name, dataset in examples.by_split().items():
        yield f"{name.capitalize()}: {_size(members(dataset))}"
        yield from part_lines(name, dataset)
    max_length, doc_stride = setup.sizes_for(job, config, tokenizer)
    limit = setup.answer_rule(job.answers, config).max_answer_length
    yield f"In several windows of {max_length:,} tokens that overlap by {doc_stride:,}: {share(windows > 1)}"
    yield f"Unanswerable: {share(answers == 0)}"
    yield f"With an answer longer than the {limit:,} tokens of --max_answer_length: {share(answers > limit)}"
    yield from length_histogram(np.concatenate([np.asarray(source.lengths) for source in sources]))


def _size(datasets: Sequence["QaDataset"]) -> str:
    questions = counted(sum(len(each.question_bounds) - 1 for each in datasets), "question")
    tokens = counted(sum(each.total_tokens for each in datasets), "token")
    return f"{questions} in {counted(sum(map(len, datasets)), 'window')}, {tokens}"

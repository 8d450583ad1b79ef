"""Recognising from a row's columns which job the data is meant for, so that an error can name that job."""

import re
from collections import Counter
from collections.abc import Collection, Iterable, Mapping
from typing import Any, NamedTuple

from finetune.inputs.rows import Row, column_key

WORD_COLUMNS = ("tokens", "words")
TAG_COLUMNS = ("ner_tags", "tags", "ner", "labels", "pos_tags", "upos", "chunk_tags")
SPAN_COLUMNS = ("spans", "entities", "ents")
SOURCES_AND_TARGETS = (
    *(("source", "target"), ("src", "tgt"), ("source_text", "target_text"), ("input_text", "target_text")),
    *(("article", "highlights"), ("article", "summary"), ("document", "summary"), ("dialogue", "summary")),
    ("text", "summary"),
)

_LANGUAGE = re.compile(r"[a-z]{2}(_[a-z]{2})?")


class DataKind(NamedTuple):
    """`description` completes "The rows look like ...". Each of the `jobs` trains on such rows."""

    description: str
    jobs: tuple[str, ...]


def kind_of_row(fields: Mapping[str, Any]) -> DataKind | None:
    def has(*names: str) -> bool:
        return all(fields.get(name) is not None for name in names)

    def has_any(*names: str) -> bool:
        return any(map(has, names))

    if has_any(*WORD_COLUMNS) and has_any(*TAG_COLUMNS):
        return DataKind("words with a tag each", ("tag",))
    if has("text") and has_any(*SPAN_COLUMNS):
        return DataKind("texts with labelled spans", ("tag",))
    if (has("question", "context") and _has_extracted_answer(fields)) or has_any("paragraphs", "qas"):
        return DataKind("questions with answers in a context", ("qa",))
    if has("chosen", "rejected") or has("chosen_response", "rejected_response"):
        return DataKind("preference pairs", ("dpo", "reward"))
    if has_any("messages", "conversations", "conversation"):
        return DataKind("chats", ("clm",))
    languages = [name for name in fields if name != "id" and _LANGUAGE.fullmatch(name)]
    if has("translation") or (len(languages) == 2 and all(isinstance(fields[name], str) for name in languages)):
        return DataKind("translations", ("seq2seq",))
    if any(has(*pair) for pair in SOURCES_AND_TARGETS):
        return DataKind("source and target texts", ("seq2seq",))
    if has_any("prompt", "instruction", "question") and has_any("completion", "output", "response", "answer"):
        return DataKind("prompts with completions", ("clm",))
    if has_any("image", "image_path", "img") and has_any("label", "labels", "class"):
        return DataKind("labelled images", ("vision",))
    if has_any("text", "sentence", "sentence1", "premise", "question1") and has_any("label", "labels", "gold_label"):
        return DataKind("labelled texts", ("classify",))
    # A job that knows none of the columns of the rows under "data" takes the whole file for one row.
    if isinstance(rows := fields.get("data"), list) and rows and isinstance(rows[0], dict):
        return kind_of_row({column_key(str(name)): value for name, value in rows[0].items()})
    return DataKind("plain text", ("clm", "mlm")) if list(fields) == ["text"] else None


def other_job_advice(rows: Iterable[Row], own_jobs: Collection[str]) -> str:
    """A sentence to append to an error, with its leading space. Empty unless most rows are for some other job."""
    kinds = Counter(kind_of_row(row.fields) for row in rows)
    kind = max(kinds, key=kinds.__getitem__, default=None)
    if kind is None or any(job in own_jobs for job in kind.jobs):
        return ""
    jobs = " or ".join(f"`finetune {job}`" for job in kind.jobs)
    return f" The rows look like {kind.description}: such data is for {jobs}."


def _has_extracted_answer(fields: Mapping[str, Any]) -> bool:
    answer = fields.get("answer")
    is_in_context = isinstance(answer, str) and answer in str(fields["context"])
    return is_in_context or any(fields.get(name) is not None for name in ("answers", "answer_start"))

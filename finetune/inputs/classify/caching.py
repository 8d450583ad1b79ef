"""A corpus's classes and tokenised examples, each found in the cache or built once."""

import functools
from collections.abc import Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from finetune.inputs.cache.keys import tokenizer_digest
from finetune.inputs.cache.store import Cache
from finetune.inputs.cache.table import Chunk, Table, TableWriter
from finetune.inputs.cache.workers import batched, batched_by_size, map_in_order, progress_bar
from finetune.inputs.classify.corpus import Corpus, CorpusSplit, RowScan
from finetune.inputs.classify.dataset import ClassifyDataset, TextEncoder, characters_in
from finetune.inputs.classify.mixture import SourceCorpus, shared_scans
from finetune.inputs.labels.class_names import class_file_of
from finetune.inputs.labels.label_space import Target
from finetune.inputs.mixing import (
    Evaluated,
    FileTally,
    sizes_by_entry,
)
from finetune.inputs.readers import Split

_BATCH_ROWS = 1000
_BATCH_CHARACTERS = 1_000_000
_SCAN_COLUMNS = {"held_out": "<i8"}
# The flags, other than a split's own, that decide which texts and labels its rows give.
_MEANING_FLAGS = (
    *("task_name", "text_columns", "label_column", "problem_type", "label_delimiter", "decimal_comma"),
    *("skip_bad_rows", "validation_split_percentage"),
)


@dataclass(frozen=True)
class _HeldOut:
    """The positions in a scan's table. They are read only if examples have to be tokenised."""

    table: Table

    def __iter__(self) -> Iterator[int]:
        return (position for chunk in self.table.value_chunks("held_out") for position in chunk.tolist())


@dataclass(frozen=True)
class CachedCorpus:
    corpus: Corpus
    cache: Cache

    def scan(self, seed: int, model_labels: Sequence[str]) -> RowScan:
        """Cached like the examples, so that a restart reads no row."""
        shared, (key, files) = self.corpus.shared, self.scan_inputs(model_labels)
        key["seed"] = seed if self.corpus.options.validation_split_percentage else None
        key["shared"] = shared and shared.to_json()

        def build(writer: TableWriter) -> dict[str, Any]:
            scan = self.corpus.scan(seed, model_labels)
            for positions in batched(scan.held_out, _BATCH_ROWS):
                writer.append(Chunk.of([{"held_out": positions}], _SCAN_COLUMNS))
            return scan.to_json()

        table = self.cache.table(key, _SCAN_COLUMNS, build, files=files, source=self.corpus.sources.defining.name)
        return replace(RowScan.from_json(table.notes), held_out=_HeldOut(table), held_out_digest=table.fingerprint)

    def scan_inputs(self, model_labels: Sequence[str]) -> tuple[dict[str, Any], tuple[Path, ...]]:
        """The key and the files that decide the columns and the classes."""
        split, options = self.corpus.sources.defining, self.corpus.options
        class_file = class_file_of(split, options)
        key = {
            **self._key(split),
            "class_file": [class_file is not None, options.class_file is not None],
            "model_labels": list(model_labels),
            "trained": self.corpus.trained,
        }
        return key, split.files if class_file is None else (*split.files, class_file)

    def labelled_test(self, scan: RowScan) -> CorpusSplit | None:
        split = self.corpus.sources.test
        if split is None:
            return None
        key = {**self._key(split), "is_labelled": [scan.columns, scan.labels.names]}

        def build(_: TableWriter) -> dict[str, Any]:
            return {"is_labelled": self.corpus.labelled_test(scan) is not None}

        table = self.cache.table(key, {}, build, files=split.files, source=split.name)
        return CorpusSplit(split, self.corpus.options.max_eval_samples) if table.notes["is_labelled"] else None

    def training(self, scan: RowScan, encoder: TextEncoder) -> ClassifyDataset:
        assert self.corpus.train is not None
        return self.dataset(self.corpus.train, scan, encoder)

    def evaluated(
        self, source: str, part: CorpusSplit, scan: RowScan, encoder: TextEncoder
    ) -> Evaluated[ClassifyDataset]:
        dataset = self.dataset(part, scan, encoder)
        if part.is_held_out:
            return Evaluated(source, dataset, {"validation": len(dataset)})
        return Evaluated(
            source, dataset, sizes_by_entry(part.split, dataset.table.notes["examples_by_file"], len(dataset))
        )

    def dataset(self, part: CorpusSplit, scan: RowScan, encoder: TextEncoder) -> ClassifyDataset:
        key = {
            **self._key(part.split),
            "scan": replace(scan, labels=replace(scan.labels, origin="")).to_json(),
            "part": [part.limit, part.is_held_out],
            "tokenizer": [tokenizer_digest(encoder.tokenizer), encoder.tokenizer.truncation_side, encoder.max_length],
        }
        build = functools.partial(self._build, part, scan, encoder)
        table = self.cache.table(key, encoder.columns, build, files=part.split.files, source=part.split.name)
        return ClassifyDataset(table, scan.labels)

    def _key(self, split: Split) -> dict[str, Any]:
        return {"split": split.identity, **{flag: getattr(self.corpus.options, flag) for flag in _MEANING_FLAGS}}

    def _build(self, part: CorpusSplit, scan: RowScan, encoder: TextEncoder, writer: TableWriter) -> dict[str, Any]:
        tally = FileTally(part.split)

        def rows() -> Iterator[tuple[list[str], Target]]:
            for text, target, place in self.corpus.examples(part, scan):
                tally.add(place)
                yield text, target

        batches = batched_by_size(rows(), _BATCH_ROWS, lambda row: characters_in(row[0]), _BATCH_CHARACTERS)
        workers = self.corpus.options.preprocessing_num_workers
        class_counts, truncated, longest = np.zeros(len(scan.labels.names), np.int64), 0, 0
        with (
            closing(map_in_order(encoder.encode, batches, workers)) as chunks,
            progress_bar(f"Tokenising {part.split.name}") as bar,
        ):
            for chunk, full_lengths in chunks:
                writer.append(chunk)
                if scan.labels.names:
                    class_counts += np.bincount(chunk.values["labels"], minlength=len(class_counts))
                truncated += int(np.count_nonzero(chunk.lengths["input_ids"] < full_lengths))
                longest = max(longest, *full_lengths)
                bar.update(len(chunk))
        return {
            "class_counts": class_counts.tolist(),
            "truncated": truncated,
            "longest": longest,
            "examples_by_file": tally.counts(),
        }


def cached_shared_scans(corpora: Sequence[SourceCorpus], cache: Cache, model_labels: Sequence[str]) -> list[RowScan]:
    inputs = [CachedCorpus(corpus, cache).scan_inputs(model_labels) for _, corpus in corpora]
    table = cache.table(
        {
            "sources": [
                [bool(source.name), key, len(files)] for (source, _), (key, files) in zip(corpora, inputs, strict=True)
            ]
        },
        {},
        lambda _: {"scans": [scan.to_json() for scan in shared_scans(corpora, model_labels)]},
        files=[path for _, files in inputs for path in files],
        source=", ".join(corpus.sources.defining.name for _, corpus in corpora),
    )
    return [RowScan.from_json(scan) for scan in table.notes["scans"]]

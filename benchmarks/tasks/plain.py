"""Each job in plain transformers: its features, its collator and its scores. Nothing here uses ds-finetune."""

import math
from abc import ABC, abstractmethod
from collections.abc import Iterator
from typing import Any

import torch
import transformers

from benchmarks.tasks.cases import BATCH, DOC_STRIDE, MAX_TARGET_LENGTH, Case, Rows

_MAX_ANSWER_TOKENS = 30


class PlainTask(ABC):
    model: Any
    collator: Any

    def __init__(self, case: Case, all_rows: Rows) -> None:
        self.case = case
        self.tokenizer = transformers.AutoTokenizer.from_pretrained(case.model)
        self.load(all_rows)

    @abstractmethod
    def load(self, all_rows: Rows) -> None:
        """Set the model and the collator."""

    @abstractmethod
    def features(self, row: dict[str, Any]) -> Rows: ...

    @abstractmethod
    def scores(self, rows: Rows) -> dict[str, float]:
        """On the scales of transformers' example scripts."""

    def _batches(self, features: Rows) -> Iterator[Any]:
        for start in range(0, len(features), BATCH):
            yield self.collator(features[start : start + BATCH])


class Tagging(PlainTask):
    def load(self, all_rows: Rows) -> None:
        self.tags = sorted({tag for row in all_rows for tag in row["ner_tags"]})
        self.model = transformers.AutoModelForTokenClassification.from_pretrained(
            self.case.model, num_labels=len(self.tags)
        )
        self.collator = transformers.DataCollatorForTokenClassification(self.tokenizer)

    def features(self, row: dict[str, Any]) -> Rows:
        encoding = self.tokenizer(row["tokens"], is_split_into_words=True)
        words = encoding.word_ids()
        labels = [
            -100 if word is None or word == previous else self.tags.index(row["ner_tags"][word])
            for previous, word in zip([None, *words], words, strict=False)
        ]
        return [{"input_ids": encoding["input_ids"], "labels": labels}]

    def scores(self, rows: Rows) -> dict[str, float]:
        from seqeval.metrics import f1_score

        features = sorted((each for row in rows for each in self.features(row)), key=lambda f: len(f["input_ids"]))
        expected, predicted = [], []
        for batch in self._batches(features):
            for labels, best in zip(batch["labels"], self.model(**batch).logits.argmax(-1), strict=True):
                expected.append([self.tags[label] for label in labels[labels >= 0]])
                predicted.append([self.tags[label] for label in best[labels >= 0]])
        return {"f1": float(f1_score(expected, predicted))}


class QuestionAnswering(PlainTask):
    def load(self, all_rows: Rows) -> None:
        self.model = transformers.AutoModelForQuestionAnswering.from_pretrained(self.case.model)
        self.collator = transformers.DataCollatorWithPadding(self.tokenizer)

    def features(self, row: dict[str, Any]) -> Rows:
        start = row["answers"]["answer_start"][0]
        end = start + len(row["answers"]["text"][0])
        features = []
        for window in self._windows(row):
            first, last = window.char_to_token(start, 1), window.char_to_token(end - 1, 1)
            first, last = (0, 0) if first is None or last is None else (first, last)
            features.append({"input_ids": window.ids, "start_positions": first, "end_positions": last})
        return features

    def scores(self, rows: Rows) -> dict[str, float]:
        from torchmetrics.functional.text import squad

        answers = [
            {"id": row["id"], "prediction_text": max(map(self._best_span(row), self._windows(row)))[1]} for row in rows
        ]
        return {name: float(value) for name, value in squad(answers, rows).items()}

    def _windows(self, row: dict[str, Any]) -> Any:
        limits = {"truncation": "only_second", "max_length": self.case.max_length, "stride": DOC_STRIDE}
        return self.tokenizer(row["question"], row["context"], return_overflowing_tokens=True, **limits).encodings

    def _best_span(self, row: dict[str, Any]) -> Any:
        def best(window: Any) -> tuple[float, str]:
            output = self.model(torch.tensor([window.ids]))
            scores = output.start_logits[0, :, None].float() + output.end_logits[0].float()
            in_context = torch.tensor([sequence == 1 for sequence in window.sequence_ids])
            allowed = (in_context[:, None] & in_context).triu().tril(_MAX_ANSWER_TOKENS - 1)
            first, last = divmod(int(scores.masked_fill(~allowed, -math.inf).argmax()), len(window.ids))
            return float(scores[first, last]), row["context"][window.offsets[first][0] : window.offsets[last][1]]

        return best


class MaskedLM(PlainTask):
    def load(self, all_rows: Rows) -> None:
        self.model = transformers.AutoModelForMaskedLM.from_pretrained(self.case.model)
        self.collator = transformers.DataCollatorForLanguageModeling(self.tokenizer)

    def features(self, row: dict[str, Any]) -> Rows:
        encoding = self.tokenizer(row["text"], truncation=True, max_length=self.case.max_length)
        return [{"input_ids": encoding["input_ids"]}]

    def scores(self, rows: Rows) -> dict[str, float]:
        features = sorted((each for row in rows for each in self.features(row)), key=lambda f: len(f["input_ids"]))
        losses = [(float(self.model(**b).loss), int((b["labels"] >= 0).sum())) for b in self._batches(features)]
        loss = sum(loss * count for loss, count in losses) / sum(count for _, count in losses)
        return {"loss": loss, "perplexity": math.exp(loss)}


class Seq2Seq(PlainTask):
    def load(self, all_rows: Rows) -> None:
        self.model = transformers.AutoModelForSeq2SeqLM.from_pretrained(self.case.model)
        self.collator = transformers.DataCollatorForSeq2Seq(self.tokenizer, self.model)

    def features(self, row: dict[str, Any]) -> Rows:
        flags = self.case.flags
        source, target = flags["source_prefix"] + row[flags["text_column"]], row[flags["summary_column"]]
        return [
            {
                "input_ids": self.tokenizer(source, truncation=True, max_length=self.case.max_length)["input_ids"],
                "labels": self.tokenizer(text_target=target, truncation=True, max_length=MAX_TARGET_LENGTH)[
                    "input_ids"
                ],
            }
        ]

    def scores(self, rows: Rows) -> dict[str, float]:
        import sacrebleu
        from rouge_score.rouge_scorer import RougeScorer

        texts = []
        for batch in self._batches([each for row in rows for each in self.features(row)]):
            inputs = {name: batch[name] for name in ("input_ids", "attention_mask")}
            generated = self.model.generate(**inputs, max_length=MAX_TARGET_LENGTH, num_beams=1)
            texts += self.tokenizer.batch_decode(generated, skip_special_tokens=True)
        targets = [row[self.case.flags["summary_column"]] for row in rows]
        scorer = RougeScorer(["rouge1", "rouge2", "rougeL"], use_stemmer=True)
        rouges = [scorer.score(target, text) for target, text in zip(targets, texts, strict=True)]
        return {name: 100 * sum(each[name].fmeasure for each in rouges) / len(rows) for name in scorer.rouge_types} | {
            "bleu": sacrebleu.corpus_bleu(texts, [targets]).score,
            "chrf": sacrebleu.corpus_chrf(texts, [targets]).score,
        }


TASKS: dict[str, type[PlainTask]] = {"tag": Tagging, "qa": QuestionAnswering, "mlm": MaskedLM, "seq2seq": Seq2Seq}

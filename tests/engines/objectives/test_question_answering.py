"""The choice of an answer against a search of all spans, and its scores against torchmetrics'."""

import math
import random

import pytest
import torch
from torchmetrics.functional.text import squad

from engines.objectives.question_answering.answers import Answer, WindowSpan, best_spans
from engines.objectives.question_answering.metrics import NAMES_WITH_UNANSWERABLE, squad_metrics

WORDS = ("The", "a", "an", "theatre", "red", "Red,", "tandem", "U.S.", "1,000", "Köln", "a-ha", "“x”")


def phrase(generator):
    return " ".join([*generator.choices(WORDS, k=generator.randrange(3)), generator.choice(WORDS[3:7])])


def peer_scores(texts, references):
    predictions = [{"prediction_text": text, "id": str(n)} for n, text in enumerate(texts)]
    targets = [{"answers": {"text": own or [""]}, "id": str(n)} for n, own in enumerate(references)]
    scores = squad(predictions, targets)
    return pytest.approx([scores["exact_match"].item(), scores["f1"].item()], rel=1e-5)


@pytest.mark.parametrize(("limit", "count"), [(1, 1), (4, 1), (4, 7), (100, 25)])
def test_the_best_spans_are_the_best_of_all_within_the_context_and_the_limit(limit, count):
    # Whole numbers give ties, as bf16 does.
    logits = (3 * torch.randn(3, 2, 20, generator=torch.Generator().manual_seed(limit))).round()
    logits[1, :, 12:] = -math.inf
    contexts, nulls = [(5, 19), (3, 11), (0, 1)], [0, 0, 19]

    def found(logits):
        rows = best_spans(logits, torch.tensor(contexts), torch.tensor(nulls), limit, count).view(3, count, -1)
        return [[span for span in map(WindowSpan._make, own) if span.score > -math.inf] for own in rows.tolist()]

    for spans, (starts, ends), (first, stop), null in zip(found(logits), logits, contexts, nulls, strict=True):
        pairs = [(i, j) for i in range(first, stop) for j in range(i, min(i + limit, stop))]
        assert [span.score for span in spans] == sorted((starts[i] + ends[j] for i, j in pairs), reverse=True)[:count]
        assert len(set(spans)) == len(spans)
        for span in spans:
            i, j = first + int(span.first), first + int(span.last)
            assert (i, j) in pairs
            assert span[2:6] == (starts[i], ends[j], starts[null], ends[null])
            probability = float(starts.softmax(0)[i] * ends.softmax(0)[j])
            assert math.exp(span.score - span.log_normaliser) == pytest.approx(probability, rel=1e-5)
    more_padded = found(torch.nn.functional.pad(logits, (0, 50), value=-math.inf))
    assert [[span[:2] for span in own] for own in more_padded] == [[span[:2] for span in own] for own in found(logits)]


def test_scores_match_torchmetrics_at_any_threshold_and_the_best_threshold_is_the_best():
    generator = random.Random(0)
    references = [[phrase(generator) for _ in range(generator.randrange(4))] for _ in range(60)]
    answers = [Answer(phrase(generator), 0, 1.0, generator.randrange(-3, 3) + (not own)) for own in references]

    def peer(threshold, keeps=lambda own: True):
        kept = [(answer, own) for answer, own in zip(answers, references, strict=True) if keeps(own)]
        texts = [answer.text if answer.null_score_diff <= threshold else "" for answer, _ in kept]
        return peer_scores(texts, [own for _, own in kept])

    always = squad_metrics(answers, references, None)
    assert [always["exact_match"], always["f1"]] == peer(math.inf)
    by_threshold = {threshold: squad_metrics(answers, references, threshold) for threshold in range(-4, 4)}
    for threshold, metrics in by_threshold.items():
        assert [metrics["exact_match"], metrics["f1"]] == peer(threshold)
        assert [metrics["HasAns_exact"], metrics["HasAns_f1"]] == peer(threshold, bool)
        assert [metrics["NoAns_exact"], metrics["NoAns_f1"]] == peer(threshold, lambda own: not own)
    assert tuple(metrics) == NAMES_WITH_UNANSWERABLE
    assert not any(name.startswith("NoAns") for name in squad_metrics(answers[:1], [["red"]], 0))
    for name in ("exact", "f1"):
        best = pytest.approx(max(each[name] for each in by_threshold.values()))
        assert metrics[f"best_{name}"] == best
        assert squad_metrics(answers, references, metrics[f"best_{name}_thresh"])[name] == best

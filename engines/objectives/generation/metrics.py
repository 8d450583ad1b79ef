"""ROUGE, BLEU, chrF and exact match, from 0 to 100 as the Trainer's example scripts report them."""

import functools
import importlib.util
import math
import unicodedata
from collections.abc import Sequence
from typing import Any, Literal, NamedTuple

import regex

from engines.errors import UsageError

TextMetric = Literal["exact_match", "rouge", "bleu", "chrf"]

_ROUGE_TYPES = ("rouge1", "rouge2", "rougeL", "rougeLsum")
GENERATED_METRICS = ("exact_match", *_ROUGE_TYPES, "bleu", "chrf")
_PACKAGES = {"rouge": "rouge_score", "bleu": "sacrebleu", "chrf": "sacrebleu"}

_HAN = r"\p{Han}"
_OTHER_UNSPACED = r"\p{Hiragana}\p{Katakana}\p{Thai}\p{Lao}\p{Khmer}\p{Myanmar}\p{Tibetan}"
_UNSPACED = f"[{_HAN}{_OTHER_UNSPACED}]"
_LETTER = r"[\p{L}\p{M}\p{N}]"
# A character of a script that puts no spaces between its words, or a run of other letters and digits.
_WORD = regex.compile(f"(?={_LETTER}){_UNSPACED}|(?:(?!{_UNSPACED}){_LETTER})+")
# Latin punctuation ends a sentence only before a space. The ideographic and full-width kinds need none.
_SENTENCE_END = regex.compile(r"(?<=\p{Sentence_Terminal}[\p{Pe}\p{Pf}\"']?)\s+|(?<=[\u3002\uff01\uff1f])")


class ScoredText(NamedTuple):
    prediction: str
    reference: str
    scores: dict[str, float]
    """Of the metrics that are means over the examples."""


class TextMetrics:
    """Scores in two stages, so that the ranks can share the first: ROUGE takes time quadratic in a text's length."""

    def __init__(self, metrics: Sequence[TextMetric]) -> None:
        for package in (_PACKAGES[metric] for metric in metrics if metric in _PACKAGES):
            if importlib.util.find_spec(package) is None:
                raise UsageError(
                    f"--predict_with_generate needs the package {package}. Run: pip install 'ds-finetune[generation]'"
                )
        self._metrics = metrics
        self.names = [name for metric in metrics for name in (_ROUGE_TYPES if metric == "rouge" else [metric])]

    def of_example(self, prediction: str, reference: str) -> ScoredText:
        prediction, reference = (unicodedata.normalize("NFC", text).strip() for text in (prediction, reference))
        scores = {}
        if "exact_match" in self._metrics:
            scores["exact_match"] = 100.0 * (prediction == reference)
        if "rouge" in self._metrics:
            rouge = self._rouge.score(_sentence_per_line(reference), _sentence_per_line(prediction))
            scores |= {name: 100 * score.fmeasure for name, score in rouge.items()}
        return ScoredText(prediction, reference, scores)

    def of_corpus(self, texts: Sequence[ScoredText]) -> dict[str, float]:
        """The same in any order of the texts."""
        metrics = {name: math.fsum(text.scores[name] for text in texts) / len(texts) for name in texts[0].scores}
        predictions, references = [text.prediction for text in texts], [text.reference for text in texts]
        if "bleu" in self._metrics:
            from sacrebleu.metrics import BLEU

            bleu = BLEU(tokenize=bleu_tokenizer(references), force=True)
            metrics["bleu"] = bleu.corpus_score(predictions, [references]).score
        if "chrf" in self._metrics:
            from sacrebleu.metrics import CHRF

            metrics["chrf"] = CHRF().corpus_score(predictions, [references]).score
        return metrics

    @functools.cached_property
    def _rouge(self) -> Any:
        from rouge_score.rouge_scorer import RougeScorer

        return RougeScorer(_ROUGE_TYPES, tokenizer=_RougeTokenizer())


def bleu_tokenizer(references: Sequence[str]) -> str:
    """The name of sacrebleu's tokenizer for the references' script. Its default takes a Chinese clause for one word."""
    text = "".join(references)
    han, other, letters = (regex.subn(f"[{kind}]", "", text)[1] for kind in (_HAN, _OTHER_UNSPACED, r"\p{L}"))
    if 4 * (han + other) <= letters:
        return "13a"
    # Japanese has both kinds, and sacrebleu's own tokenizer for it needs a dictionary.
    return "char" if 10 * other > han else "zh"


class _RougeTokenizer:
    """On ASCII text it is rouge-score's own, with stemming. That drops all other letters, so Greek would score 0."""

    def __init__(self) -> None:
        from rouge_score.tokenizers import DefaultTokenizer

        self._stemmed = functools.lru_cache(maxsize=2**16)(DefaultTokenizer(use_stemmer=True).tokenize)

    def tokenize(self, text: str) -> list[str]:
        words = _WORD.findall(text.lower())
        return [token for word in words for token in (self._stemmed(word) if word.isascii() else [word])]


def _sentence_per_line(text: str) -> str:
    """What rougeLsum takes. NLTK's sentence splitter would have to download a model."""
    return _SENTENCE_END.sub("\n", text)

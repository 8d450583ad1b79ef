"""Batched decoding against one prompt at a time, and the text metrics against their packages."""

import importlib.util

import pytest
import sacrebleu
import torch
import transformers
from rouge_score.rouge_scorer import RougeScorer

from engines import UsageError
from engines.objectives.generation.decoding import Decoder
from engines.objectives.generation.metrics import TextMetrics
from tests.support import tiny

_SIZES = {"vocab_size": tiny.VOCABULARY, "d_model": 16, "eos_token_id": 256}
_BART = {f"{side}_{name}": 2 for side in ("encoder", "decoder") for name in ("layers", "attention_heads", "ffn_dim")}


def scores(predictions, references):
    metrics = TextMetrics(("exact_match", "rouge", "bleu", "chrf"))
    return metrics.of_corpus(list(map(metrics.of_example, predictions, references)))


@pytest.mark.parametrize(
    "config",
    [
        transformers.T5Config(**_SIZES, d_kv=4, d_ff=16, num_layers=1, num_heads=2, decoder_start_token_id=0),
        transformers.BartConfig(**_SIZES, **_BART, decoder_start_token_id=256, forced_eos_token_id=256, init_std=1.0),
    ],
    ids=["t5", "bart"],
)
def test_an_encoder_decoder_completes_a_batch_as_it_does_each_prompt(config):
    torch.manual_seed(0)
    model = transformers.AutoModelForSeq2SeqLM.from_config(config).eval()
    prompts, keywords = [[5, 9, 7, 30, 256], [8, 256], [100, 3, 256]], {"max_new_tokens": 5, "num_beams": 2}
    completions = Decoder(model, tiny.byte_tokenizer(), keywords).generate(prompts, torch.device("cpu"))
    expected = [model.generate(torch.tensor([prompt]), **keywords)[0, 1:].tolist() for prompt in prompts]
    assert [ids + [256] * is_finished for ids, is_finished in completions] == expected


def test_english_scores_are_those_of_the_packages():
    reference = ["The cats weren't running in 2019.", 'It said "stop!"', "Snake_case dogs ran home, quickly."]
    prediction = ["A dog runs home?", "The cat was running (in 2019)."]
    ours = scores([" ".join(prediction)], [" ".join(reference)])
    scorer = RougeScorer(["rouge1", "rouge2", "rougeL", "rougeLsum"], use_stemmer=True)
    expected = {name: 100 * s.fmeasure for name, s in scorer.score("\n".join(reference), "\n".join(prediction)).items()}
    assert expected["rougeLsum"] > expected["rougeL"]
    corpus = [" ".join(prediction)], [[" ".join(reference)]]
    expected |= {"bleu": sacrebleu.corpus_bleu(*corpus).score, "chrf": sacrebleu.corpus_chrf(*corpus).score}
    assert ours == pytest.approx(expected | {"exact_match": 0})


@pytest.mark.parametrize(
    ("prediction", "reference", "rouge1", "tokenizer"),
    [
        ("Кошка спит дома весь день", "кошка спит дома весь вечер", 80, "13a"),
        ("बिल्ली घर पर सो रही", "बिल्ली घर पर सो गई", 80, "13a"),
        ("我今天很忙。", "我今天很累。", 80, "zh"),
        ("ねこが寝る", "ねこが寝た", 80, "char"),
    ],
)
def test_other_scripts_are_scored_by_their_words_or_characters(prediction, reference, rouge1, tokenizer):
    ours = scores([prediction], [reference])
    assert ours["rouge1"] == pytest.approx(rouge1)
    assert ours["bleu"] == sacrebleu.corpus_bleu([prediction], [[reference]], tokenize=tokenizer).score > 0


def test_exact_match_ignores_only_outer_space_and_how_accents_are_encoded():
    assert scores([" cafe\u0301\n", "Yes", "", "1.5"], ["caf\u00e9", "yes", "no", "15"])["exact_match"] == 25


def test_a_missing_package_is_named_with_its_extra(monkeypatch):
    monkeypatch.setattr(importlib.util, "find_spec", lambda name: None)
    with pytest.raises(UsageError, match=r"rouge_score\. Run: pip install 'ds-finetune\[generation\]'"):
        TextMetrics(("exact_match", "rouge"))

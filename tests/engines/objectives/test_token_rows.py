"""However a token objective lays texts out, their logits and gradients are those of each text alone."""

from dataclasses import dataclass

import pytest
import torch
import transformers

from engines import Settings
from engines.objectives.base import logits_of
from engines.objectives.tokens.collator import TokenCollator
from engines.objectives.tokens.objective import TokenObjective
from tests.support import classifiers


@dataclass(frozen=True, kw_only=True)
class EveryThird(TokenCollator):
    chooses: bool

    def collate(self, examples, numbers):
        chosen = [range(1, len(example["input_ids"]), 3) for example in examples] if self.chooses else None
        return self.batch(examples, numbers, labels=torch.zeros(0), targets=1, chosen=chosen)


class Logits(TokenObjective):
    def collator(self, model):
        return EveryThird(chooses=self.chooses_tokens)

    def compute_loss(self, model, batch):
        raise NotImplementedError

    def metric_names(self):
        return []


@pytest.mark.parametrize(
    ("name", "head", "is_packed", "selects_after"),
    [
        ("bert", "MaskedLM", True, "encoder.layer.1.attention"),
        ("roberta", "TokenClassification", True, "encoder.layer.1.attention"),
        ("distilbert", "TokenClassification", True, "transformer.layer.1.sa_layer_norm"),
        ("modernbert", "MaskedLM", True, ""),
        ("llama", "TokenClassification", True, ""),
        ("deberta_v3", "TokenClassification", False, ""),
        ("xlm-roberta", "QuestionAnswering", True, None),
        ("deberta_v3", "QuestionAnswering", False, None),
    ],
)
def test_logits_and_gradients_match_each_text_alone(name, head, is_packed, selects_after):
    model = getattr(transformers, f"AutoModelFor{head}").from_config(classifiers.classifier(name, 2).config).eval()
    rows, objective = classifiers.rows(5), Logits()
    objective.chooses_tokens = selects_after is not None
    collator = objective.prepare(model, Settings(), torch.device("cpu"), has_collator=False)
    assert (collator.packed, collator.rows.selects_after, collator.longest_shared) == (is_packed, selects_after, None)

    def with_gradients(logits):
        model.zero_grad()
        logits.square().mean().backward()
        return logits, {name: p.grad for name, p in model.named_parameters() if p.grad is not None}

    chosen = slice(1, None, 3) if objective.chooses_tokens else slice(None)
    alone = with_gradients(torch.cat([logits_of(model(torch.tensor([row["input_ids"]])))[0, chosen] for row in rows]))
    with objective.active(model):
        together = with_gradients(objective.logits(model, collator.collate(rows, range(5))))
    torch.testing.assert_close(together, alone, rtol=1e-4, atol=1e-5)

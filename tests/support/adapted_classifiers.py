"""Base models for classifiers with adapters, and how plain peft scores the result."""

import torch
from peft import PeftModel
from torch import nn
from transformers import AutoModelForMaskedLM, AutoModelForSequenceClassification

from tests.support import classifiers

ROWS = classifiers.rows(6)
SETTINGS = {"max_steps": 2, "learning_rate": 0.01, "lr_scheduler_type": "constant", "bf16": False, "save_steps": 0}


def save_base(folder, name):
    """A BERT that was pretrained as a masked LM has no pooler."""
    model = classifiers.classifier(name)
    (AutoModelForMaskedLM.from_config(model.config) if name == "bert" else model.base_model).save_pretrained(folder)
    return folder


def loss_of(model):
    with torch.no_grad():
        return nn.functional.cross_entropy(
            classifiers.logits_alone(model.eval(), ROWS), classifiers.labels_of(ROWS)
        ).item()


def loaded_by_peft(base, run):
    return PeftModel.from_pretrained(AutoModelForSequenceClassification.from_pretrained(base, num_labels=3), run)

"""Tiny classifiers built from their configs, rows for them, and the plain PyTorch that they are compared with."""

import torch
import transformers
from tokenizers import processors
from transformers import AutoModelForSequenceClassification, AutoTokenizer

from tests.support import tiny

PAD = 256

# Weights of the usual size would leave a tiny model's logits nearly blind to its input.
_SHARED = {"vocab_size": tiny.VOCABULARY, "hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 4}
_SHARED |= {"pad_token_id": PAD, "bos_token_id": PAD, "eos_token_id": PAD, "initializer_range": 0.2}
_BERT = {"intermediate_size": 48, "hidden_dropout_prob": 0.0, "attention_probs_dropout_prob": 0.0}
_DEBERTA = {**_BERT, "pooler_hidden_size": 32, "relative_attention": True, "pos_att_type": ["p2c", "c2p"]}
_DEBERTA |= {
    "position_buckets": 16,
    "norm_rel_ebd": "layer_norm",
    "share_att_key": True,
    "position_biased_input": False,
}
_MODERN = {"intermediate_size": 48, "local_attention": 8, "cls_token_id": 1, "sep_token_id": 2}
CONFIGS = {
    "bert": ("bert", _BERT),
    "roberta": ("roberta", _BERT),
    "xlm-roberta": ("xlm-roberta", _BERT),
    "deberta_v2": ("deberta-v2", {**_DEBERTA, "conv_kernel_size": 3}),
    "deberta_v3": ("deberta-v2", _DEBERTA),
    "albert": ("albert", {**_BERT, "embedding_size": 16, "classifier_dropout_prob": 0.0}),
    "deberta": ("deberta-v2", {**_BERT, "pooler_hidden_size": 32, "relative_attention": True, "pos_att_type": ["c2p"]}),
    "distilbert": ("distilbert", {"hidden_dim": 48, "dropout": 0, "attention_dropout": 0, "seq_classif_dropout": 0}),
    "modernbert": ("modernbert", _MODERN),
    "modernbert_mean": ("modernbert", {**_MODERN, "classifier_pooling": "mean"}),
    "llama": tiny.CONFIGS["llama"],
    "gpt2": tiny.CONFIGS["gpt2"],
}


def classifier(name="bert", num_labels=3, **changes):
    model_type, own = CONFIGS[name]
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(model_type, **{**_SHARED, **own, "num_labels": num_labels, **changes})
    return transformers.AutoModelForSequenceClassification.from_config(config)


def save_base(folder, name="bert"):
    """A pretrained model's folder: a tokenizer, and no head."""
    classifier(name).base_model.save_pretrained(folder)
    tokenizer = tiny.byte_tokenizer()
    tokenizer.backend_tokenizer.post_processor = processors.TemplateProcessing(
        single="! $A", pair="! $A ~ $B", special_tokens=[(mark, tokenizer.vocab[mark]) for mark in "!~"]
    )
    tokenizer.save_pretrained(folder)
    return folder


def rows(count, kind="single", classes=3, seed=0):
    """From 2 to 60 tokens. Some hold the padding token, inside them or at their end."""
    generator = torch.Generator().manual_seed(seed)
    made = []
    for number, row in enumerate(tiny.rows(count, seed)):
        ids = row["input_ids"]
        if number % 3 == 0:
            ids[-1 if number % 2 else 1] = PAD
        values = torch.rand(classes, generator=generator)
        label = {"single": int(values.argmax()), "multi": (values > 0.5).float().tolist(), "value": float(values[0])}
        made.append({"input_ids": ids, "labels": label[kind]})
    return made


def logits_alone(model, rows):
    """Each row in a forward pass of its own, so that there is nothing to pad or to pack."""
    return torch.cat([model(**{k: torch.tensor([v]) for k, v in r.items() if k != "labels"}).logits for r in rows])


def labels_of(rows):
    return torch.tensor([row["labels"] for row in rows])


def plain_training(model, rows, loss_of, *, lr, batch_size=4, epochs=2, max_norm=0.0):
    """SGD in file order on `loss_of(model, rows)`. Gives each step's loss and gradient norm."""
    optimizer, history = torch.optim.SGD(model.parameters(), lr=lr), []
    model.train()
    for start in [*range(0, len(rows), batch_size)] * epochs:
        loss = loss_of(model, rows[start : start + batch_size])
        optimizer.zero_grad()
        loss.backward()
        norm = torch.nn.utils.clip_grad_norm_(model.parameters(), max_norm or float("inf"))
        optimizer.step()
        history.append({"loss": loss.item(), "grad_norm": norm.item()})
    return history


def plain_logits(folder, *texts, **limits):
    model, tokenizer = AutoModelForSequenceClassification.from_pretrained(folder), AutoTokenizer.from_pretrained(folder)
    with torch.no_grad():
        return model(**tokenizer(*texts, padding=True, return_tensors="pt", **limits)).logits


def loss_of(model, rows):
    return torch.nn.functional.cross_entropy(logits_alone(model, rows), labels_of(rows))

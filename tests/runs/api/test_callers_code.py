"""What a caller brings to the Python API: a model's own loss, a criterion, a collator, a scheduler, a callback."""

import copy
import functools
import logging

import pytest
import torch
import transformers
from timm.scheduler import CosineLRScheduler, PlateauLRScheduler
from torch import nn
from torch.nn.functional import cross_entropy
from torch.utils.data import DataLoader

import engines
from tests.support import classifiers, tiny
from tests.support.reference import assert_same_curve, assert_same_weights, plain_training, sgd

LR = 0.3
X = torch.randn(9, 5, generator=torch.Generator().manual_seed(0))
Y = torch.tensor([0, 2, 1, 1, 0, 2, 2, 1, 0])
PAIRS = list(zip(X, Y, strict=True))
WEIGHTS = torch.tensor([1.0, 5.0, 0.5])


@pytest.fixture
def settings(tmp_path):
    """Steps of four examples, in uneven micro-batches."""
    plain = {"optim": "sgd", "learning_rate": LR, "lr_scheduler_type": "constant", "max_grad_norm": 0}
    batch = {"global_batch_size": 4, "per_device_train_batch_size": 3, "num_train_epochs": 2, "shuffle": False}
    return lambda **changes: engines.Settings(output_dir=tmp_path / "run", bf16=False, **plain | batch | changes)


def linear(outputs=3):
    torch.manual_seed(0)
    return nn.Linear(5, outputs)


def plain_curve(model, pairs, loss_of):
    def loss(model, rows):
        return loss_of(model, *map(torch.stack, zip(*rows, strict=True)))

    return classifiers.plain_training(model, pairs, loss, lr=LR)


def focal(logits, labels):
    losses = cross_entropy(logits, labels, reduction="none")
    return ((1 - (-losses).exp()) ** 2 * losses).mean()


class Focal(nn.Module):
    def __init__(self, form):
        super().__init__()
        self.head, self.form = linear(), form

    def forward(self, x, labels=None):
        logits = self.head(x)
        return logits if labels is None else self.form(focal(logits, labels), logits)


FORMS = {
    "dict": lambda loss, logits: {"loss": loss, "logits": logits},
    "tuple": lambda loss, logits: (loss, logits),
    "logits first": lambda loss, logits: (logits, loss),
    "output": lambda loss, logits: transformers.modeling_outputs.SequenceClassifierOutput(loss, logits),
    "alone": lambda loss, logits: loss,
}


@pytest.mark.parametrize("form", FORMS)
def test_a_modules_own_loss_is_trained_and_evaluated(form, settings):
    model, plain = Focal(FORMS[form]), linear()
    result = engines.train(model, PAIRS, settings(), eval_data=PAIRS)
    assert_same_curve(result.history, plain_curve(plain, PAIRS, lambda model, x, y: focal(model(x), y)))
    assert result.metrics["eval_loss"] == pytest.approx(focal(plain(X), Y).item(), rel=1e-5)
    if form != "alone":
        assert result.metrics["eval_accuracy"] == pytest.approx((plain(X).argmax(1) == Y).float().mean().item())


def test_class_weights_replace_a_modules_own_loss(settings):
    result = engines.train(Focal(FORMS["tuple"]), PAIRS, settings(), class_weights=WEIGHTS.tolist())
    assert_same_curve(result.history, plain_curve(linear(), PAIRS, lambda m, x, y: cross_entropy(m(x), y, WEIGHTS)))


def test_a_module_that_takes_labels_and_returns_no_loss_gets_the_usual_one(settings):
    model = Focal(lambda loss, logits: logits)
    result = engines.train(model, PAIRS, settings())
    assert_same_curve(result.history, plain_curve(linear(), PAIRS, lambda model, x, y: cross_entropy(model(x), y)))


def test_a_subclass_of_a_transformers_model_keeps_its_own_loss(settings):
    class FocalBert(transformers.BertForSequenceClassification):
        def forward(self, input_ids, attention_mask=None, labels=None):
            logits = super().forward(input_ids, attention_mask).logits
            return {"logits": logits, "loss": focal(logits, labels)}

    plain, rows = classifiers.classifier(), classifiers.rows(8)
    model = FocalBert(plain.config)
    model.load_state_dict(plain.state_dict())

    def loss(model, rows):
        return focal(classifiers.logits_alone(model, rows), classifiers.labels_of(rows))

    result = engines.train(model, rows, settings(num_train_epochs=1))
    assert_same_curve(result.history, classifiers.plain_training(plain, rows, loss, lr=LR, epochs=1))


def test_a_loss_that_stays_empty_for_want_of_labels_is_reported(settings, caplog):
    class Wrapper(nn.Module):
        def __init__(self):
            super().__init__()
            self.inner = classifiers.classifier()

        def forward(self, **inputs):
            return self.inner(**inputs)

    engines.train(Wrapper(), classifiers.rows(4), settings())
    assert caplog.text.count("a parameter called `labels`") == 1


@pytest.mark.parametrize(
    ("form", "warning"),
    [
        (lambda logits: {"logits": logits, "loss": None}, "a parameter called `labels`"),
        (lambda logits: (logits, None), "a parameter called `labels`"),
        (lambda logits: (logits, logits.square().mean()), "no part of the loss"),
    ],
)
def test_a_loss_that_is_not_used_is_reported_once(form, warning, settings, caplog):
    class WithTargets(Focal):
        def forward(self, x, targets=None):
            return self.form(self.head(x))

    result = engines.train(WithTargets(form), PAIRS, settings())
    assert_same_curve(result.history, plain_curve(linear(), PAIRS, lambda model, x, y: cross_entropy(model(x), y)))
    assert caplog.text.count(warning) == 1


def test_one_examples_squeezed_logit_is_not_taken_for_the_loss(settings):
    class Regressor(nn.Module):
        def __init__(self):
            super().__init__()
            self.head = linear(1)

        def forward(self, x, labels):
            return self.head(x).squeeze(), (self.head(x)[:, 0] - labels).abs().mean()

    pairs = list(zip(X, X[:, 0], strict=True))
    with pytest.raises(engines.UsageError, match="two scalars"):
        engines.evaluate(Regressor(), pairs[:1], engines.Settings(bf16=False))
    result = engines.train(Regressor(), pairs, settings())
    assert_same_curve(result.history, plain_curve(linear(1), pairs, lambda m, x, y: (m(x)[:, 0] - y).abs().mean()))


class Bigram(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.table = nn.Embedding(tiny.VOCABULARY, tiny.VOCABULARY)

    def forward(self, input_ids, labels=None):
        logits = self.table(input_ids)
        if labels is None:
            return {"logits": logits}
        loss = cross_entropy(logits[:, :-1].flatten(0, 1), labels[:, 1:].flatten(), label_smoothing=0.3)
        return {"loss": loss, "logits": logits}


def test_a_plain_language_models_own_loss_is_used_but_not_for_the_perplexity(settings):
    rows, model = tiny.rows(4), Bigram()
    logits = torch.cat([model.table.weight[row["input_ids"][:-1]] for row in rows]).detach()
    labels = torch.tensor([label for row in rows for label in row["labels"][1:]])
    smoothed = cross_entropy(logits, labels, label_smoothing=0.3).item()

    scores = engines.evaluate(model, rows, engines.Settings(bf16=False, per_device_eval_batch_size=3))
    assert scores["eval_loss"] == pytest.approx(smoothed, rel=1e-5)
    assert scores["eval_perplexity"] == pytest.approx(cross_entropy(logits, labels).exp().item(), rel=1e-5)
    assert engines.train_clm(model, rows, settings()).history[0]["loss"] == pytest.approx(smoothed, rel=1e-5)


class Unshifted(Bigram):
    """Expects the data to shift the labels, as nanoGPT does."""

    def __init__(self, form, is_uniform=False, **options):
        super().__init__()
        self.form, self.options = form, options
        if is_uniform:
            nn.init.zeros_(self.table.weight)

    def forward(self, input_ids, labels=None):
        logits = self.table(input_ids)
        if labels is None:
            return logits
        return self.form(cross_entropy(logits.flatten(0, 1), labels.flatten(), **self.options), logits)


def after_one_step(model, rows, **options):
    weight = model.table.weight.detach().clone().requires_grad_()
    logits = torch.cat([weight[row["input_ids"][:-1]] for row in rows])
    cross_entropy(logits, torch.tensor([label for row in rows for label in row["labels"][1:]]), **options).backward()
    return weight.detach() - LR * weight.grad


@pytest.mark.parametrize("is_uniform", [False, True])
@pytest.mark.parametrize("form", FORMS)
def test_a_plain_language_model_that_does_not_shift_labels_learns_the_next_token(form, is_uniform, settings):
    rows, model = tiny.rows(4), Unshifted(FORMS[form], is_uniform, label_smoothing=0.3)
    expected = after_one_step(model, rows, label_smoothing=0.3)
    engines.train_clm(model, rows, settings(max_steps=1))
    torch.testing.assert_close(model.table.weight, expected)


def test_a_loss_that_cannot_be_checked_for_its_shift_gives_way_to_the_usual_one(settings, caplog):
    rows, model = tiny.rows(4), Unshifted(FORMS["dict"], ignore_index=-1)
    expected = after_one_step(model, rows)
    engines.train_clm(model, rows, settings(max_steps=1))
    torch.testing.assert_close(model.table.weight, expected)
    assert "not Unshifted's own, which could not be checked" in caplog.text


CRITERIA = {
    "plain": nn.CrossEntropyLoss(),
    "weighted": nn.CrossEntropyLoss(WEIGHTS, label_smoothing=0.1),
    "ignoring": nn.CrossEntropyLoss(ignore_index=1),
    "functional": functools.partial(cross_entropy, weight=WEIGHTS),
    "function": focal,
    "with an option": lambda logits, labels, smooth=False: cross_entropy(logits, labels, label_smoothing=0.3 * smooth),
    "with optional weights": lambda logits, labels, weight=None: cross_entropy(logits, labels, weight),
}


@pytest.mark.parametrize("name", CRITERIA)
def test_a_criterion_gives_the_loss_of_the_whole_step(name, settings):
    result = engines.train(linear(), PAIRS, settings(), loss_fn=CRITERIA[name])
    assert_same_curve(result.history, plain_curve(linear(), PAIRS, lambda model, x, y: CRITERIA[name](model(x), y)))


@pytest.mark.parametrize(
    "loss_fn",
    [
        lambda outputs, labels, model=None: cross_entropy(outputs, labels) + model.bias.sum(),
        lambda outputs, labels, net=None: cross_entropy(outputs, labels) + net.bias.sum(),
        lambda outputs, labels, *others: cross_entropy(outputs, labels) + others[0].bias.sum(),
    ],
)
def test_an_optional_model_is_still_given(loss_fn, settings):
    result = engines.train(linear(), PAIRS, settings(), loss_fn=loss_fn)
    assert_same_curve(result.history, plain_curve(linear(), PAIRS, lambda model, x, y: loss_fn(model(x), y, model)))


def test_a_criterion_does_not_broadcast_labels_against_a_column_of_logits(settings):
    pairs = list(zip(X, X[:, 0], strict=True))
    result = engines.train(linear(1), pairs, settings(), loss_fn=nn.MSELoss())
    assert_same_curve(result.history, plain_curve(linear(1), pairs, lambda m, x, y: (m(x)[:, 0] - y).square().mean()))


def test_a_criterion_of_a_language_model_is_given_next_tokens(settings):
    rows, model, plain = tiny.rows(8), tiny.causal_lm(), tiny.causal_lm()
    result = engines.train_clm(model, rows, settings(), loss_fn=nn.CrossEntropyLoss())
    assert_same_curve(result.history, plain_training(plain, rows, batch_size=4, epochs=2, make_optimizer=sgd(LR)))


@pytest.mark.parametrize(("loss_fn", "cause"), [(nn.CrossEntropyLoss, "an instance"), (nn.Bilinear(3, 1, 1), "saved")])
def test_a_loss_that_cannot_be_used_is_refused(loss_fn, cause, settings):
    with pytest.raises(engines.UsageError, match=cause):
        engines.train(linear(), PAIRS, settings(), loss_fn=loss_fn)


class SeesAll(Bigram):
    def forward(self, input_ids):
        logits = self.table(input_ids)
        return logits + logits.mean(dim=1, keepdim=True)


def t5():
    config = transformers.T5Config(vocab_size=tiny.VOCABULARY, d_model=16, d_ff=16, d_kv=4, num_layers=1, num_heads=2)
    return transformers.T5ForConditionalGeneration(config)


NOT_CAUSAL = {
    "t5": t5,
    "tagger": lambda: transformers.AutoModelForTokenClassification.from_config(classifiers.classifier().config),
    "causal tagger": lambda: transformers.AutoModelForTokenClassification.from_config(tiny.causal_lm().config),
    "masked": lambda: transformers.BertForMaskedLM(classifiers.classifier().config),
    "encoder with a causal head": lambda: transformers.BertLMHeadModel(classifiers.classifier().config),
    "plain": SeesAll,
}


@pytest.mark.parametrize("name", NOT_CAUSAL)
def test_train_clm_refuses_a_model_that_is_not_causal(name, settings):
    with pytest.raises(engines.UsageError, match=r"not (a )?causal"):
        engines.train_clm(NOT_CAUSAL[name](), tiny.rows(4), settings())


def test_a_collator_of_transformers_pads_every_set_and_is_spared_the_raw_text(settings):
    rows = [{"input_ids": row["input_ids"], "label": row["labels"], "text": "raw"} for row in classifiers.rows(8)]
    model, collator = classifiers.classifier(), transformers.DataCollatorWithPadding(tiny.byte_tokenizer())
    plain, plain_rows = copy.deepcopy(model), classifiers.rows(8)

    def loss(model, rows):
        return cross_entropy(classifiers.logits_alone(model, rows), classifiers.labels_of(rows))

    result = engines.train(model, rows, settings(num_train_epochs=1), eval_data=rows, data_collator=collator)
    assert_same_curve(result.history, classifiers.plain_training(plain, plain_rows, loss, lr=LR, epochs=1))
    assert result.metrics["eval_loss"] == pytest.approx(loss(plain, plain_rows).item(), rel=1e-4)


def test_a_collator_may_make_the_tokens(settings):
    texts, tokenizer = ["a short one", "and one that is longer"] * 2, tiny.byte_tokenizer()
    rows = [{"input_ids": ids, "labels": ids} for ids in tokenizer(texts)["input_ids"]]
    model, plain = tiny.causal_lm(), tiny.causal_lm()
    collate = functools.partial(tokenizer, padding=True, return_tensors="pt")
    engines.train_clm(model, texts, settings(), data_collator=collate)
    plain_training(plain, rows, batch_size=4, epochs=2, make_optimizer=sgd(LR))
    assert_same_weights(model.state_dict(), plain.state_dict())


def test_two_collators_are_refused(settings):
    with pytest.raises(engines.UsageError, match="Keep one"):
        engines.train(linear(), DataLoader(PAIRS, 3, collate_fn=list), settings(), data_collator=lambda rows: rows)


@pytest.mark.parametrize("t_in_epochs", [False, True])
def test_a_timm_scheduler_counts_steps(t_in_epochs, settings, caplog):
    def cosine(optimizer, total_steps):
        return CosineLRScheduler(optimizer, t_initial=total_steps, t_in_epochs=t_in_epochs)

    result = engines.train(linear(), PAIRS, settings(), scheduler=cosine)
    expected = LR * (1 + torch.cos(torch.pi * torch.arange(6) / 6)) / 2
    assert [line["learning_rate"] for line in result.history] == pytest.approx(expected.tolist(), rel=1e-5)
    assert ("are taken as steps" in caplog.text) == t_in_epochs


def test_timms_plateau_scheduler_is_refused(settings):
    with pytest.raises(engines.UsageError, match="on the step alone"):
        engines.train(linear(), PAIRS, settings(), scheduler=lambda optimizer, _: PlateauLRScheduler(optimizer))


@pytest.mark.parametrize("steps", [1, 10])
def test_the_cosine_schedule_warns_of_nothing(steps, settings, caplog):
    with caplog.at_level(logging.WARNING):
        engines.train(linear(), PAIRS, settings(lr_scheduler_type="cosine", max_steps=steps))
    assert not [record for record in caplog.records if record.levelno >= logging.WARNING]


def test_the_advice_on_a_scheduler_block_can_be_followed(settings):
    config = {"zero_optimization": {"stage": 2}, "scheduler": {"type": "WarmupLR"}}
    with pytest.raises(engines.UsageError, match=r'Remove the "scheduler" block.*--lr_scheduler_type') as error:
        engines.train_dist(linear(), PAIRS, settings(deepspeed=config, lr_scheduler_type="cosine"))
    assert "auto" not in str(error.value)


def test_the_trainers_names_of_optimizers_are_accepted():
    assert engines.Settings(optim="adamw_torch") == engines.Settings(optim="adamw")
    assert engines.Settings(optim="adamw_bnb_8bit").optim == "adamw_8bit"


def test_a_callbacks_method_that_is_never_called_is_reported(settings, caplog):
    class ByEpoch(engines.Callback):
        def on_epoch_end(self):
            raise AssertionError

    engines.train(linear(), PAIRS, settings(), callbacks=[ByEpoch(), engines.Callback()])
    assert caplog.text.count("which no run calls") == 1
    assert "ByEpoch has on_epoch_end" in caplog.text

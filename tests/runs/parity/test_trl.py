"""One step of each preference loss, and of a reward model, against TRL's own trainer for it.

With SGD at a learning rate of 1, the weights fall by exactly the gradient. TRL takes the step in one micro-batch, since
some of its losses change with the accumulation, and ds-finetune takes it in several uneven ones.
"""

import os
from typing import NamedTuple

import pytest
import torch

import engines
from engines.distributed import world
from engines.objectives.reward import Reward
from engines.trainer.fit import fit
from engines.trainer.task import Task
from tests.support import classifiers, tiny
from tests.support.ranks import on_ranks

TOLERANCE = 1e-5

# Model-written. A byte is a token, so the prompts and the answers differ widely in length.
PAIRS = [
    {"prompt": "Name a colour. ", "chosen": "Blue.", "rejected": "Seven, or perhaps a Tuesday."},
    {"prompt": "?", "chosen": "Please ask a complete question.", "rejected": "!"},
    {"prompt": "The ferry leaves at nine and takes two hours. It arrives at ", "chosen": "11", "rejected": "12"},
    {"prompt": "2 + 2 = ", "chosen": "4", "rejected": "22, of course"},
    {"prompt": "Say hello: ", "chosen": "Hello there, how are you?", "rejected": "Hello. Go away."},
    {"prompt": "Ice is ", "chosen": "frozen water.", "rejected": "hot."},
    {"prompt": "Yes or no? ", "chosen": "Yes", "rejected": "It depends on what the question is about."},
]
UNPAIRED = [
    {"prompt": pair["prompt"], "completion": pair["chosen" if label else "rejected"], "label": label}
    for pair, label in zip(PAIRS, [True, False, True, True, False, True, False], strict=True)
]
MARGINS = [0.0, 0.5, 2.0, 0.25, 1.0, 0.0, 3.0]

# The same names and values go to both sides.
PAIRED_LOSSES = {
    "sigmoid": {"loss_type": ["sigmoid"]},
    "ipo": {"loss_type": ["ipo"], "beta": 0.5},
    "robust": {"loss_type": ["robust"], "label_smoothing": 0.2},
    "hinge": {"loss_type": ["hinge"], "beta": 0.5},
    "sigmoid_norm": {"loss_type": ["sigmoid_norm"], "beta": 2.0},
    "apo_zero": {"loss_type": ["apo_zero"], "beta": 0.2},
    "sigmoid+sft": {"loss_type": ["sigmoid", "sft"], "loss_weights": [0.8, 0.3]},
}
SIMPO = {"beta": 2.5, "simpo_gamma": 0.7}
ORPO = {"beta": 0.4}
KTO = {"beta": 0.2, "desirable_weight": 1.2, "undesirable_weight": 1.5}
# The model's family, whether the pairs have margins, and the options.
REWARD_MODELS = {
    "decoder": ("llama", False, {}),
    "encoder with margins": ("bert", True, {"center_rewards_coefficient": 0.05}),
}

REWARDS = {"rewards/chosen", "rewards/rejected", "rewards/margins", "logps/chosen", "logps/rejected"}
PAIR_METRICS = REWARDS | {"rewards/accuracies"}
REWARD_MODEL_METRICS = {"accuracy", "margin", "min_reward", "mean_reward", "max_reward"}

STEP = {"optim": "sgd", "learning_rate": 1.0, "lr_scheduler_type": "constant", "max_grad_norm": 0, "max_steps": 1}
STEP |= {"bf16": False, "save_strategy": "no", "logging_steps": 1}


class Step(NamedTuple):
    gradient: torch.Tensor
    logged: dict
    prompts: list | None = None
    """In the order that TRL gave the rows."""


def policy(*, has_reference=True):
    """The seeds keep each mean margin far from 0, where it would be mostly the rounding of its large terms."""
    return tiny.causal_lm(seed=0 if has_reference else 3, initializer_range=0.1)


def reference():
    """Another model, and on most texts a worse one, so that KTO's KL term is not clamped to 0."""
    return tiny.causal_lm(seed=1, initializer_range=0.25)


def reward_model(name):
    return classifiers.classifier(name, num_labels=1, pad_token_id=257)


def flat_weights(model):
    return torch.cat([parameter.detach().flatten() for _, parameter in sorted(model.named_parameters())])


def tokenised(row):
    tokenizer = tiny.byte_tokenizer()
    example = {"prompt_ids": tokenizer.encode(row["prompt"])}
    for name in row.keys() & {"chosen", "rejected", "completion"}:
        example[f"{name}_ids"] = [*tokenizer.encode(row[name]), tokenizer.eos_token_id]
    return example | ({"label": row["label"]} if "label" in row else {})


def reward_examples(*, with_margins):
    examples = []
    for pair, margin in zip(map(tokenised, PAIRS), MARGINS, strict=True):
        example = {name: pair["prompt_ids"] + pair[name] for name in ("chosen_ids", "rejected_ids")}
        examples.append(example | ({"margin": margin} if with_margins else {}))
    return examples


def steps_of_trl(folder):
    """TRL's step for each case, by the case's name."""
    import datasets
    import trl
    from trl.experimental import cpo, orpo

    # Otherwise accelerate would start a process group.
    del os.environ["RANK"], os.environ["LOCAL_RANK"], os.environ["WORLD_SIZE"]

    def step(trainer_type, config_type, model, rows, options, pad_token="<|end|>", **models):
        tokenizer, before = tiny.byte_tokenizer(), flat_weights(model)
        tokenizer.add_special_tokens({"pad_token": pad_token})
        own = {"per_device_train_batch_size": len(rows), "gradient_checkpointing": False, "disable_tqdm": True}
        config = config_type(folder, use_cpu=True, report_to="none", **STEP, **own, **options)
        dataset = datasets.Dataset.from_list(rows)
        trainer = trainer_type(model, args=config, train_dataset=dataset, processing_class=tokenizer, **models)
        trainer.train()
        prompts = [row.get("prompt") for row in trainer.train_dataset]
        return Step(before - flat_weights(model), trainer.state.log_history[0], prompts)

    steps = {
        name: step(trl.DPOTrainer, trl.DPOConfig, policy(), PAIRS, options, ref_model=reference())
        for name, options in PAIRED_LOSSES.items()
    }
    simpo = SIMPO | {"loss_type": "simpo", "cpo_alpha": 0}
    steps["simpo"] = step(cpo.CPOTrainer, cpo.CPOConfig, policy(has_reference=False), PAIRS, simpo)
    steps["orpo"] = step(orpo.ORPOTrainer, orpo.ORPOConfig, policy(has_reference=False), PAIRS, ORPO)
    steps["kto"] = step(trl.KTOTrainer, trl.KTOConfig, policy(), UNPAIRED, KTO, ref_model=reference())
    for name, (family, with_margins, options) in REWARD_MODELS.items():
        rows = reward_examples(with_margins=with_margins)
        steps[name] = step(trl.RewardTrainer, trl.RewardConfig, reward_model(family), rows, options, "<|pad|>")
    return steps


@pytest.fixture(scope="module")
def trl_steps(tmp_path_factory):
    # In a process of its own, since accelerate's state is global.
    (steps,) = on_ranks(1, steps_of_trl, tmp_path_factory.mktemp("trl"))
    return steps


def our_step(model, examples, folder, train):
    """`train(settings)` trains `model` on `examples`."""
    before, micro_batch_tokens = flat_weights(model), []

    def count_tokens(_, inputs):
        if torch.is_grad_enabled():
            micro_batch_tokens.append(inputs[0].numel())

    model.get_input_embeddings().register_forward_pre_hook(count_tokens)
    result = train(
        engines.Settings(**STEP, global_batch_size=len(examples), max_tokens_per_microbatch=100, output_dir=folder)
    )
    assert len(set(micro_batch_tokens)) >= 3
    return Step(before - flat_weights(result.model), result.history[0])


def our_preference_step(rows, folder, **options):
    model, examples = policy(has_reference="ref_model" in options), [tokenised(row) for row in rows]
    return our_step(model, examples, folder, lambda settings: engines.train_dpo(model, examples, settings, **options))


def assert_same_step(ours, theirs, metrics):
    """Compares every metric that both sides log. `metrics` must be among them."""
    assert (ours.gradient - theirs.gradient).norm() < TOLERANCE * theirs.gradient.norm()
    shared = ours.logged.keys() & theirs.logged.keys()
    assert shared >= {"loss", "grad_norm", *metrics}
    expected = {name: theirs.logged[name] for name in shared}
    assert {name: ours.logged[name] for name in shared} == pytest.approx(expected, rel=TOLERANCE)


@pytest.mark.parametrize("name", PAIRED_LOSSES)
def test_a_loss_with_a_reference_matches_trls_dpo_trainer(name, trl_steps, tmp_path):
    ours = our_preference_step(PAIRS, tmp_path, ref_model=reference(), **PAIRED_LOSSES[name])
    assert 0 < ours.logged["rewards/accuracies"] < 1
    assert_same_step(ours, trl_steps[name], PAIR_METRICS)


def test_simpo_matches_trls_cpo_trainer(trl_steps, tmp_path):
    ours = our_preference_step(PAIRS, tmp_path, loss_type="simpo", **SIMPO)
    assert_same_step(ours, trl_steps["simpo"], PAIR_METRICS)


def test_orpo_matches_trls_orpo_trainer(trl_steps, tmp_path):
    ours = our_preference_step(PAIRS, tmp_path, loss_type="orpo", **ORPO)
    assert_same_step(ours, trl_steps["orpo"], PAIR_METRICS | {"nll_loss", "log_odds_ratio", "log_odds_chosen"})


def test_kto_matches_trls_kto_trainer_when_it_has_the_same_partners(trl_steps, tmp_path, monkeypatch):
    # TRL shuffles the rows, and then gives each prompt the previous row's answer.
    theirs = trl_steps["kto"]
    rows = sorted(UNPAIRED, key=lambda row: theirs.prompts.index(row["prompt"]))
    monkeypatch.setattr("engines.objectives.preference.data.partner_of", lambda index, size, seed: (index - 1) % size)
    ours = our_preference_step(rows, tmp_path, ref_model=reference(), loss_type="kto", **KTO)
    assert ours.logged["kl"] > 0
    assert_same_step(ours, theirs, REWARDS | {"kl"})


@pytest.mark.parametrize("name", REWARD_MODELS)
def test_a_reward_model_matches_trls_reward_trainer(name, trl_steps, tmp_path):
    family, with_margins, options = REWARD_MODELS[name]
    model, examples = reward_model(family), reward_examples(with_margins=with_margins)
    task = Task(model, Reward(**options), examples)
    ours = our_step(model, examples, tmp_path, lambda settings: fit(task, settings, world.one_device()))
    assert_same_step(ours, trl_steps[name], REWARD_MODEL_METRICS)

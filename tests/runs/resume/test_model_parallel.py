"""A model-parallel run resumes under ZeRO, the reverse too, and on its own layout to the last bit."""

import pytest

from tests.support.model_parallel import PIPELINE, TENSOR
from tests.support.ranks import on_ranks
from tests.support.reference import assert_same_curve, assert_same_weights
from tests.support.runs import assert_identical, history, train, weights

# Shards this small split the optimizer state of most tensors into several slices.
SMALL_SHARDS = {"max_shard_megabytes": 0.002}
PLACES = {
    2: {"zero3": ("zero3", {}), "tensor": ("ddp", TENSOR), "pipeline": ("ddp", PIPELINE)},
    4: {"zero2": ("zero2", {}), "tensor with zero2": ("zero2", TENSOR), "pipeline with zero1": ("zero1", PIPELINE)},
}
SAVED = [name for places in PLACES.values() for name in places]


def train_unbroken(ranks, folder):
    for name, (layout, parallelism) in PLACES[ranks].items():
        train(layout, folder / name, parallelism | SMALL_SHARDS | {"save_steps": 4})


@pytest.fixture(scope="module")
def unbroken(tmp_path_factory):
    folder = tmp_path_factory.mktemp("unbroken")
    for ranks in PLACES:
        on_ranks(ranks, train_unbroken, ranks, folder)
    return folder


def resume_each(layout, parallelism, names, unbroken, folder):
    for name in names:
        train(
            layout,
            folder / name,
            parallelism | {"resume_from_checkpoint": unbroken / name / "checkpoint-4", "save_steps": 0},
        )


@pytest.mark.parametrize(
    ("ranks", "place"), [(2, "zero3"), (2, "tensor"), (2, "pipeline"), *((4, name) for name in SAVED[4:])]
)
def test_every_checkpoint_follows_its_unbroken_curve(ranks, place, unbroken, tmp_path):
    # Four ranks are slow, so they leave out the sources that differ from another only in the number of replicas.
    names = SAVED if ranks == 2 else [place, "zero3", "pipeline" if "tensor" in place else "tensor"]
    on_ranks(ranks, resume_each, *PLACES[ranks][place], names, unbroken, tmp_path)
    for name in names:
        assert_same_curve(history(tmp_path / name), history(unbroken / "zero3"))
        assert_same_weights(weights(tmp_path / name), weights(unbroken / "zero3"))
    assert_identical(tmp_path / place, unbroken / place)


def break_and_resume(folder, settings, model):
    train("ddp", folder / "unbroken", settings, model=model)
    train(
        "ddp", folder / "resumed", settings | {"resume_from_checkpoint": folder / "unbroken/checkpoint-4"}, model=model
    )


@pytest.mark.parametrize(
    ("settings", "model"),
    [
        (TENSOR | {"optim": "adamw_8bit"}, "llama_tied"),
        (PIPELINE | {"optim": "adamw_8bit", "activation_compression": "direct"}, "gpt2_dropout"),
    ],
    ids=["tensor", "pipeline"],
)
def test_dropout_rounding_and_an_8_bit_optimizer_resume_exactly(settings, model, tmp_path):
    on_ranks(2, break_and_resume, tmp_path, settings, model)
    assert_identical(tmp_path / "resumed", tmp_path / "unbroken")

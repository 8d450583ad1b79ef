import pytest

from finetune.inputs.pairs.examples import load_pair_examples
from finetune.inputs.pairs.options import PairDataOptions
from tests.support.chats import tiny_tokenizer


@pytest.fixture
def tokenizer():
    return tiny_tokenizer("chatml")


@pytest.fixture
def load(tmp_path, write, tokenizer):
    """The examples of some rows, or of a file."""

    def load(data, form="pairs", *, tokenizer=tokenizer, model_limit=None, **flags):
        options = PairDataOptions(train_file=write(data) if isinstance(data, list) else data, **flags)
        return load_pair_examples(
            options, tokenizer, form=form, model_limit=model_limit, cache_dir=str(tmp_path), seed=0
        )

    return load


@pytest.fixture
def texts(load, tokenizer):
    """Each training example as a tuple of its values, with the ids decoded."""

    def texts(data, form="pairs", *, tokenizer=tokenizer, **flags):
        return [
            tuple(tokenizer.decode(value) if key.endswith("_ids") else value for key, value in example.items())
            for example in load(data, form, tokenizer=tokenizer, **flags).train
        ]

    return texts

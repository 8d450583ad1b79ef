"""Examples that hold several documents."""

import pytest

from engines.data.dataset import Data
from engines.data.loader import Loader
from engines.data.microbatches import MicroBatchLimits
from engines.data.sampler import Position, Sampler
from engines.errors import UsageError
from engines.objectives.causal_lm.collator import TokenCollator

BLOCK = {"input_ids": list(range(100)), "document_lengths": [2] * 20 + [60]}


@pytest.mark.parametrize("limits", [MicroBatchLimits(100), MicroBatchLimits(2**62, examples=1)])
def test_padded_documents_keep_within_a_micro_batchs_limit_and_count_as_their_examples(limits):
    loader = Loader(Data([BLOCK] * 3), Sampler(3, 3), TokenCollator(), limits, rank=0, ranks=1)
    step = loader.step_at(Position())
    assert max(micro.batch.inputs["input_ids"].numel() for micro in step) <= 100
    assert sum(micro.example_count for micro in step) == 3
    assert sum(micro.batch.targets for micro in step) == 3 * (100 - 21)


@pytest.mark.parametrize("lengths", [[50, 49], [100, 0], [101, -1], [50.0, 50.0], [[50, 50]], 100, []])
def test_lengths_that_do_not_divide_the_example_are_refused(lengths):
    with pytest.raises(UsageError, match=r"example 7: `document_lengths` must .* its 100 tokens"):
        TokenCollator(packed=True).collate([BLOCK | {"document_lengths": lengths}], [7])


def test_a_document_that_must_run_alone_is_never_collated_with_its_neighbours():
    with pytest.raises(UsageError, match="example 7 has a document of 60 tokens"):
        TokenCollator(longest_shared=59).collate([BLOCK], [7])

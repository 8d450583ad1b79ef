"""Masks have the shares that were asked for, and depend on nothing but their key."""

import numpy as np
import pytest

from engines.objectives.masked_lm.masking import Masking, WordPieces

MASK, SIZE = 4, 1000
IS_ORDINARY = np.arange(SIZE) > MASK
MASKING = Masking(mask_id=MASK, is_ordinary=IS_ORDINARY)


def text(length, seed=0):
    return np.array([2, *np.random.default_rng(seed).integers(5, SIZE, length), 3])


@pytest.mark.parametrize("length", [10, 200])
def test_the_shares_are_berts_for_short_and_long_texts_and_special_tokens_are_left_alone(length):
    ids = text(length)
    draws = [MASKING.for_training(ids, 0, 0, example) for example in range(40_000 // length)]
    seen = np.concatenate([each.input_ids[each.positions] for each in draws])
    labels = np.concatenate([each.labels for each in draws])
    assert len(seen) / 40_000 == pytest.approx(0.15, abs=0.003)
    assert [np.mean(seen == MASK), np.mean(seen == labels)] == pytest.approx([0.8, 0.1], abs=0.02)
    assert seen.min() == MASK
    assert set(np.concatenate([each.positions for each in draws])) == set(range(1, length + 1))
    for each in draws[:50]:
        restored = each.input_ids.copy()
        restored[each.positions] = each.labels
        assert restored.tolist() == ids.tolist()


def test_the_seed_the_epoch_and_the_example_each_change_the_masks():
    keys = [(0, 0, 0), (1, 0, 0), (0, 1, 0), (0, 0, 1), (0, 0, 0)]
    positions = [tuple(MASKING.for_training(text(100), *key).positions) for key in keys]
    assert len(set(positions)) == 4 and positions[0] == positions[-1]


def test_the_masks_are_those_that_earlier_checkpoints_were_trained_with():
    ids = np.arange(5, 45)
    training, evaluation = MASKING.for_training(ids, 42, 1, 7), MASKING.for_evaluation(ids)
    assert [training.positions.tolist(), training.input_ids[training.positions].tolist()] == [
        [7, 12, 24, 34, 35, 37],
        [4, 4, 4, 4, 4, 548],
    ]
    assert evaluation.positions.tolist() == [0, 9, 11, 14, 35, 36]


def test_a_short_text_has_one_target_and_one_of_special_tokens_has_none():
    assert MASKING.for_evaluation([2, 9, 3]).labels.tolist() == [9]
    assert MASKING.for_evaluation([2, 1, 3]).labels.tolist() == []


def test_a_word_is_chosen_and_treated_as_a_whole():
    pieces = WordPieces(joins_previous=np.arange(SIZE) % 2 == 1, joins_next=np.ones(SIZE, bool))
    masking, ids = Masking(mask_id=MASK, is_ordinary=IS_ORDINARY, word_pieces=pieces), text(300)
    words, share = np.cumsum(ids % 2 == 0), 0.0
    for example in range(100):
        masked = masking.for_training(ids, 0, 0, example)
        for affected in (masked.positions, np.flatnonzero(masked.input_ids == MASK)):
            assert affected.tolist() == np.flatnonzero(np.isin(words, words[affected]) & IS_ORDINARY[ids]).tolist()
        share += len(masked.positions) / 300 / 100
    assert share == pytest.approx(0.15, abs=0.01)

"""Adafactor finds the rows and columns of any slice of a weight."""

import itertools

import torch

from engines.backends.optimizer_layout import _boxes
from engines.backends.slices import ParamRange
from engines.optim.adafactor import Stack


def test_boxes_cover_exactly_a_slice():
    for stack, columns in ((Stack(3, 3, 2), None), (Stack(4, 1, 1), None), (Stack(1, 3, 6), (3, 6))):
        weight = torch.arange(torch.Size(stack).numel()).view(stack)
        values = weight[..., slice(*columns or (None,))].flatten()
        for start, end in itertools.combinations(range(len(values) + 1), 2):
            held = torch.cat([torch.full((2,), -1), values[start:end]])
            boxes = list(_boxes(ParamRange("weight", start, end - start, 2, columns), stack))
            assert len(boxes) <= 5
            assert sum(box.values_in(held).numel() for box in boxes) == end - start
            assert all(torch.equal(box.values_in(held), weight[box[1:]]) for box in boxes)

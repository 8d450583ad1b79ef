"""fp16's dynamic loss scale."""

from itertools import accumulate

import torch

from engines.optim.loss_scale import LossScale, LossScaling


def scales(scaling, overflows):
    first = LossScale(scaling.initial)
    moved = accumulate(overflows, lambda scale, overflowed: scaling.after(scale, overflowed=overflowed), initial=first)
    return [scale.value for scale in moved][1:]


def test_the_loss_scale_moves_as_torchs_does():
    overflows = [digit == "1" for digit in "11100001000000001101000011"]
    weight = torch.zeros(1, requires_grad=True)
    scaler, optimizer, expected = torch.amp.GradScaler("cpu", growth_interval=4), torch.optim.SGD([weight]), []
    for overflowed in overflows:
        optimizer.zero_grad()
        scaler.scale(weight * (torch.inf if overflowed else 1)).backward()
        scaler.step(optimizer)
        scaler.update()
        expected.append(scaler.get_scale())
    assert scales(LossScaling(window=4, hysteresis=1), overflows) == expected


def test_hysteresis_forgives_the_first_overflow():
    assert scales(LossScaling(initial=8, minimum=2), [True] * 4) == [8, 4, 2, 2]

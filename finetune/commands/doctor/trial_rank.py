"""One rank of the doctor's trial: a tiny classifier under ZeRO-2, against the same steps in plain PyTorch."""

import copy
import sys
import tempfile
from collections.abc import Sequence

from engines import Settings, TrainingFailed
from finetune.console.exits import run

_STEPS, _LEARNING_RATE = 2, 0.5


def main(argv: Sequence[str]) -> None:
    import torch
    from torch import nn

    from engines import train_dist

    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(8, 16), nn.Tanh(), nn.Linear(16, 3))
    inputs, labels = torch.randn(8, 8), torch.randint(3, (8,))
    plain, expected = copy.deepcopy(model), []
    optimizer = torch.optim.SGD(plain.parameters(), _LEARNING_RATE)
    for _ in range(_STEPS):
        optimizer.zero_grad()
        loss = nn.functional.cross_entropy(plain(inputs), labels)
        loss.backward()
        optimizer.step()
        expected.append(loss.item())

    with tempfile.TemporaryDirectory() as folder:
        settings = Settings(
            deepspeed="zero2",
            global_batch_size=len(inputs),
            max_steps=_STEPS,
            optim="sgd",
            learning_rate=_LEARNING_RATE,
            lr_scheduler_type="constant",
            max_grad_norm=0,
            bf16=False,
            output_dir=folder,
        )
        result = train_dist(model, torch.utils.data.TensorDataset(inputs, labels), settings)
        losses = [line["loss"] for line in result.history]
        # The run is in rank 0's folder, which must last until every rank has read it.
        torch.distributed.barrier()
    if not torch.allclose(torch.tensor(losses), torch.tensor(expected), rtol=1e-4):
        raise TrainingFailed(f"the losses are {losses}, and those of plain PyTorch {expected}.")


if __name__ == "__main__":
    sys.exit(run(main, sys.argv[1:]))

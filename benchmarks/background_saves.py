"""How long a save stalls training with and without --save_in_background, and how much its writing slows the steps.

    python -m benchmarks.background_saves [--ranks 2]

The model and the layout are those of benchmarks.checkpointing, and both runs use this checkout's code. Each rank
computes on one thread. So with fewer ranks than cores the writer has a core of its own, as it has beside a GPU, and
otherwise it takes its time from the steps. As in a real run, a save begins only after the one before it is written.
"""

import argparse
import os
import statistics
import tempfile
import time
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any
from unittest.mock import patch

from benchmarks.checkpointing import ROWS, ZERO, write_model
from benchmarks.harness import on_fresh_ranks, print_table, with_spread
from engines import Callback


class _Measured(Exception):
    """Ends a run without its last checkpoint and its final model."""


@dataclass
class Timings(Callback):
    saves: int
    stalls: list[float] = field(default_factory=list)
    writes: list[float] = field(default_factory=list)
    """From the start of a stall to the end of the step in which the checkpoint was complete."""
    idle_steps: list[float] = field(default_factory=list)
    steps_while_writing: list[float] = field(default_factory=list)
    _step_began: float | None = None
    _saves_began: list[float] = field(default_factory=list)

    def timed(self, save: Callable[..., None]) -> Callable[..., None]:
        """`save` is due after every step. It is skipped until a step has run with no save in flight."""

        def save_if_idle(*arguments: Any, **options: Any) -> None:
            if len(self.idle_steps) < len(self.stalls):
                return
            self._saves_began.append(time.perf_counter())
            save(*arguments, **options)
            self._step_began = time.perf_counter()
            self.stalls.append(self._step_began - self._saves_began[-1])
            if len(self.writes) == self.saves:
                raise _Measured

        return save_if_idle

    def on_step(self, record: Mapping[str, Any], model: Any) -> None:
        if self._step_began is not None:
            steps = self.steps_while_writing if len(self.writes) < len(self.stalls) else self.idle_steps
            steps.append(time.perf_counter() - self._step_began)
        if len(self.writes) == self.saves:
            raise _Measured
        self._step_began = time.perf_counter()

    def on_save(self, checkpoint: Path) -> None:
        self.writes.append(time.perf_counter() - self._saves_began[len(self.writes)])


def _train(folder: Path, options: argparse.Namespace, in_background: bool) -> Timings:
    os.environ["OMP_NUM_THREADS"] = "1"
    import torch

    from engines import Pretrained, Settings, train_clm_ds
    from engines.trainer.loop import Loop

    torch.set_num_threads(1)
    timings = Timings(options.saves)
    settings = Settings(
        output_dir=str(folder / ("background" if in_background else "foreground")),
        deepspeed=ZERO,
        bf16=False,
        global_batch_size=2,
        max_steps=1000,
        save_steps=1,
        save_in_background=in_background,
        max_shard_megabytes=options.shard,
    )
    # Each of these is all that the loop does for a save.
    name = "_start_background_save" if in_background else "_save"
    with patch.object(Loop, name, timings.timed(getattr(Loop, name))), suppress(_Measured):
        train_clm_ds(Pretrained(folder / "base"), ROWS, settings, callbacks=[timings])
    return timings


def measure(options: argparse.Namespace) -> list[str]:
    with tempfile.TemporaryDirectory(dir=options.folder) as name:
        folder = Path(name)
        (parameters,) = on_fresh_ranks(1, write_model, folder, options.layers)
        runs = []
        for in_background in (False, True):
            os.sync()
            runs.append(on_fresh_ranks(options.ranks, _train, folder, options, in_background))
    stalls = [[max(ranks) for ranks in zip(*(each.stalls for each in run), strict=True)] for run in runs]
    background = runs[1][0]
    return [
        f"{parameters / 1e6:.0f}M",
        str(options.ranks),
        *(with_spread(seconds, ".2f") for seconds in stalls),
        f"{statistics.median(stalls[1]) / statistics.median(stalls[0]):.2f}",
        *(with_spread(s, ".2f") for s in (background.writes, background.idle_steps, background.steps_while_writing)),
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--layers", type=int, default=22, help="Each has 12.8M parameters.")
    parser.add_argument("--ranks", type=int, default=2)
    parser.add_argument("--saves", type=int, default=3)
    parser.add_argument("--shard", type=float, default=50, help="--max_shard_megabytes")
    parser.add_argument("--folder", help="Where to write. Default: the temporary folder.")
    stalls = ("Stall, s", "in the background", "Ratio", "Until it is written")
    print_table(("Parameters", "Ranks", *stalls, "A step, s", "while writing"), [measure(parser.parse_args())])


if __name__ == "__main__":
    main()

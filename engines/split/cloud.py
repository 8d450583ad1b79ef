"""The cloud's side of a split run: it checks the edge's handshake, and then serves its requests."""

import copy
import dataclasses
import json
import logging
import signal
import time
from collections.abc import Callable, Mapping
from contextlib import ExitStack, closing, suppress
from pathlib import Path
from typing import Any

from engines.backends.base import Step
from engines.backends.remote import RemoteSide
from engines.checkpoint.resuming import Checkpoint
from engines.checkpoint.saving import Saver
from engines.checkpoint.state import TrainState
from engines.checkpoint.weights import ModelWriter
from engines.config import precision
from engines.config.run_config import RunConfig
from engines.distributed.interrupts import Interrupts
from engines.distributed.mesh import Mesh
from engines.distributed.world import World
from engines.errors import TrainingFailed, TrainingStopped, UsageError
from engines.models.pretrained import Pretrained
from engines.models.source import ModelHandle, ModelSource, enable_activation_checkpointing
from engines.reporting.recording import Recording
from engines.settings import Settings, as_record, origin_of
from engines.settings.outputs import DEFAULT_LOGGING_STEPS
from engines.split.cloud_backend import CloudBackend
from engines.split.connection import Connection, PeerClosed
from engines.split.halves import SplitPoint, model_identity
from engines.split.protocol import LAYOUT, SHARED_SETTINGS, Handshake, RpcChannel, release
from engines.storage import locking
from engines.storage.manifest import DamagedCheckpoint, Manifest, read_verified
from engines.storage.run_folder import RunFolder
from engines.system import atomic
from engines.system.memory import peak_memory_bytes

logger = logging.getLogger(__name__)


def serve(
    config: Any, source_of: Callable[[Any], Pretrained], own: Settings, world: World, listen: Callable[[], Connection]
) -> None:
    """Serve one edge until it is done. `source_of` returns this side's pretrained weights for a config."""
    # The time limit runs while the edge is waited for.
    interrupts, connection = Interrupts(own, world), listen()
    edge, outcome = RpcChannel(connection), {"status": "failed", "message": "it was interrupted."}
    try:
        hello = edge.receive()
        settings = _agreed_settings(own, hello)
        run_config = RunConfig(settings, None, precision.choose(settings, world), Mesh(world))
        with locking.lock_run_folder(settings, world) as run, precision.matmul_precision(settings, world.device):
            handle = _agreed_source(config, source_of, hello).handle(settings.seed)
            _CloudServer(handle, run_config, run, edge, hello, interrupts).serve()
    except Exception as error:
        is_ours = isinstance(error, UsageError | TrainingFailed)
        message = str(error) if is_ours else f"{type(error).__name__}: {error}"
        outcome = {"status": "refused" if isinstance(error, UsageError) else "failed", "message": message}
        raise
    finally:
        connection.close(outcome)


class _CloudServer(RemoteSide):
    """Handles the edge's requests, whose JSON keys are its methods' arguments.

    It is also its own `Saver`'s remote side, where it stands for the edge, which has asked for the save.
    """

    _backend: CloudBackend
    _saver: Saver
    _recording: Recording

    def __init__(
        self,
        handle: ModelHandle,
        run_config: RunConfig,
        run: RunFolder,
        edge: RpcChannel,
        hello: Mapping[str, Any],
        interrupts: Interrupts,
    ) -> None:
        self._handle, self._run_config, self._run, self._edge, self._hello = handle, run_config, run, edge, hello
        if run_config.settings.gradient_checkpointing:
            enable_activation_checkpointing(handle.model)
        _, self._part = SplitPoint(**hello["division"]).parts(handle)
        self._identity = model_identity(handle, self._part)
        _check_same_model(hello["model"], self._identity)
        self._interrupts = interrupts
        self._held = ExitStack()
        self._step, self._token, self._pair = 0, "", ""
        self._saved: Path | None = None

    def serve(self) -> None:
        requests: dict[str, Callable[..., dict[str, Any] | None]] = {
            "find": self._find,
            "start": self._start,
            "take": self._take,
            "step": self._train,
            "update": self._update,
            "infer": self._infer,
            "save": self._save,
            "forget": self._forget,
            "load": self._load,
            "fetch": self._fetch,
            "record": self._record,
            "report": lambda: self._recording.finish(),
            "clock": lambda: {"time": time.perf_counter()},
        }
        self._edge.send()
        layer = self._hello["division"]["layer"]
        logger.info("The edge has connected. This side starts after layer %d, and saves to %s.", layer, self._run.path)
        with self._held:
            try:
                while True:
                    request = self._edge.receive()
                    if (answer := requests[request.pop("do")](**request)) is not None:
                        self._edge.send(**answer)
            except PeerClosed as closed:
                self._end(closed)

    def save(self, step: int, *, with_optimizer: bool) -> dict[str, Any]:
        return {"side": "cloud", "run": self._token, "pair": self._pair}

    def _find(self, step: int, pair: str) -> dict[str, Any]:
        path = self._run.checkpoint(int(step))
        try:
            half = read_verified(path, self._run.world).half or {}
            is_pair = (half.get("side"), half.get("pair")) == ("cloud", pair)
            reason = None if is_pair else f"the cloud's {path} is of another run"
        except DamagedCheckpoint as error:
            reason = f"the cloud's half is damaged ({error})"
        if not path.is_dir():
            reason = f"the cloud has no {path}; start it with the --output_dir that it had"
        return {"obstacle": reason}

    def _start(self, run: str, step: int, saved: int, with_optimizer: bool) -> dict[str, Any]:
        self._token, self._step = run, int(step)
        self._refuse_another_run()
        handle, run_config, folder, lengths = self._handle, self._run_config, self._run, self._hello["lengths"]
        handshake = Handshake(**self._hello["terms"])
        buffered_lengths = None if lengths is None else dict(enumerate(lengths))
        backend = self._backend = CloudBackend(handle, self._part, run_config, self._edge, handshake, buffered_lengths)
        self._held.enter_context(closing(backend))
        backend.load(handle.tensors(run_config.world))
        if self._step:
            self._saved = folder.checkpoint(int(saved))
            checkpoint = Checkpoint(self._saved, Manifest.read(self._saved))
            checkpoint.restore(backend, with_optimizer=with_optimizer)
            logger.info("Resuming from %s.", self._saved)
        with folder.on_main():
            folder.start_from(self._step, None, evaluated=False, best_step=None)
        writer = ModelWriter(
            backend, handle, backend.checkpoint_format, None, int(run_config.settings.max_shard_megabytes * 1e6)
        )
        description = self._description()
        self._saver = Saver(
            folder, writer, run_config.settings, lambda _: description | {"upcoming_examples": None}, self
        )
        self._saver.check()
        self._held.enter_context(self._interrupts.listening())
        origin = {"command": run_config.settings.command, "directory": str(Path.cwd())}
        self._held.enter_context(folder.keeping_status(lambda: {"step": self._step} | origin | description))
        self._interrupts.start(self._saver.checkpoint_bytes())
        return {}

    def _refuse_another_run(self) -> None:
        """Starting sets later checkpoints aside, and another run could not resume without them."""
        for path in map(self._run.checkpoint, self._run.checkpoint_steps()):
            with suppress(DamagedCheckpoint):
                if (Manifest.read(path).half or {}).get("run") != self._token:
                    raise UsageError(f"{self._run.path} holds another run ({path.name}). Choose another --output_dir.")

    def _take(self, names: list[str]) -> None:
        self._backend.load(self._edge.receive_tensors({name: self._backend.shapes[name] for name in names}))

    def _train(self, number: int, epoch: int, lengths: list[list[int]], examples: Any) -> dict[str, Any]:
        backend, self._step = self._backend, number + 1
        with backend.timeline.span("step", f"step {self._step}"):
            backend.accumulate(
                Step(backend.blanks(lengths, examples), 1.0, number, epoch, self._run_config.settings.seed)
            )
        return {"squares": backend.squared_norm, "stop_signal": int(self._interrupts.poll().stop_signal)}

    def _update(self, squares: float, divisor: float, rate: float) -> None:
        self._backend.squared_norm = squares
        for group in self._backend.optimizer.param_groups:
            group["lr"] = rate
        timeline = self._backend.timeline
        with timeline.span("step", f"end of step {self._step}"), timeline.span("compute", "update"):
            self._backend.update(divisor)
        every = self._run_config.settings.logging_steps
        # The cloud does not know the run's length, and so not what a fraction of it is.
        if self._step % (every if every >= 1 else DEFAULT_LOGGING_STEPS) == 0:
            logger.info("step %d", self._step)

    def _infer(self, lengths: list[list[int]]) -> None:
        self._backend.infer(self._backend.blanks(lengths, None))

    def _save(self, step: int, pair: str, with_optimizer: bool) -> dict[str, Any]:
        self._pair, state = pair, TrainState(total_steps=int(step), step=int(step))
        # It stays until the edge, which saves next, asks for it to be removed.
        self._saved = self._saver.checkpoint(state, is_temporary=False, with_optimizer=with_optimizer).path
        logger.info("Saved %s", self._saved)
        return {}

    def _forget(self, steps: list[int]) -> None:
        with self._run.on_main():
            for path in (self._run.checkpoint(int(step)) for step in steps):
                if path.is_dir():
                    atomic.remove_folder(path)

    def _load(self, step: int) -> dict[str, Any]:
        self._backend.load(self._backend.checkpoint_format.read(self._run.checkpoint(int(step))))
        return {}

    def _fetch(self, names: list[str]) -> None:
        self._edge.send_tensors(self._backend.parameters[name] for name in names)

    def _record(self, is_full: bool) -> dict[str, Any]:
        self._recording = Recording(self._backend.timeline, self._run.world.device, is_full=is_full)
        return {}

    def _end(self, closed: PeerClosed) -> None:
        outcome = closed.outcome
        if outcome.get("status") == "stopped":
            number = int(outcome["signal"])
            message = f"The run was stopped by {signal.Signals(number).name} after step {self._step}."
            raise TrainingStopped(message, number, self._run.path, self._saved)
        if outcome.get("status") != "finished":
            raise closed
        peak = peak_memory_bytes(self._run.world.device)
        logger.info("The run has finished, and the edge has the model. Peak memory here: %.2f GB.", peak / 1e9)

    def _description(self) -> dict[str, Any]:
        return {
            "layout": LAYOUT,
            "precision": precision.NAMES[self._run_config.dtype],
            "base_model": self._handle.reference(),
            "settings": as_record(self._run_config.settings),
            "identity": self._identity,
        }


def _agreed_settings(own: Settings, hello: Mapping[str, Any]) -> Settings:
    """The edge's settings, except for the cloud's own folders, time limits and, if it chose one, precision."""
    if hello.get("release") != release():
        raise UsageError(f"the edge runs {hello.get('release')} and the cloud {release()}. Install one on both.")
    theirs = {name: hello["settings"][name] for name in SHARED_SETTINGS}
    if origin_of(own, "bf16"):
        theirs["bf16"] = own.bf16
    resume = "auto" if hello["resumes"] and own.output_dir is not None else None
    return dataclasses.replace(own, **theirs, resume_from_checkpoint=resume, save_total_limit=None)


def _agreed_source(config: Any, source_of: Callable[[Any], Pretrained], hello: Mapping[str, Any]) -> ModelSource:
    # Sizes first: with other ones, the edge's split point may not even fit this model.
    _check_same_model(hello["model"], {f"the model's {key}": value for key, value in config.to_dict().items()})
    config, split_point = copy.deepcopy(config), SplitPoint(**hello["division"])
    config.num_labels, config.problem_type = hello["terms"]["classes"], hello["problem_type"]
    split_point.check(config)
    source = split_point.applied_to(source_of(config))
    if hello["adapter"] is None:
        return source
    # peft takes seconds to import, and only its users should wait for that.
    from engines.models.adapters.lora import Lora
    from engines.models.adapters.source import Adapted

    return Adapted(source, Lora(**hello["adapter"]), hello["bits"])


def _check_same_model(theirs: Mapping[str, Any], own: Mapping[str, Any]) -> None:
    for key, value in json.loads(json.dumps(own)).items():
        if theirs.get(key, value) != value:
            is_digest = isinstance(value, str) and len(value) == 32
            values = "" if is_digest else f", {theirs[key]} on the edge and {value} on the cloud"
            raise UsageError(
                f"the two sides have different models: they differ in {key}{values}. "
                "Give both the same --model_name_or_path and --model_revision, or copies of one folder."
            )

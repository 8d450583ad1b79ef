"""Training data that is read shard by shard while the run trains, and never as a whole."""

import functools
import itertools
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from engines.data.dataset import Data
from engines.data.mixture import Interleaving
from engines.errors import UsageError

DEFAULT_WINDOW = 4096

_SAMPLED_EXAMPLES = 16


class Shard(ABC):
    """A part of a stream that gives the same examples whenever it is read."""

    name: str
    """It stays the same when the corpus moves."""
    version: str | None = None
    """What a listing says of the content, such as the size and an ETag. A resume refuses another."""
    modified: str | None = None
    """A local file's time. A resume refuses another, unless every shard has another, as after a copy."""

    def known_version(self) -> str | None:
        """The version that a checkpoint records. Where the listing gave none, opening the shard may have."""
        return self.version

    def has_version(self, version: str) -> bool:
        """False if it is known to have another. Without a `version`, it may ask a server, and raise `DamagedData`."""
        return self.version in (None, version)

    @abstractmethod
    def read(self, start: Any, verify: bool) -> Iterator[tuple[Any, Any]]:
        """Yield each example with its position, from the one at `start`, or from the first if that is None.

        A position is any JSON value but None. The example is None for a bad row that is skipped, whose place stays
        empty. Raises `DamagedData` if the shard cannot be read or, with `verify`, if it has changed before `start`.
        """


@dataclass(frozen=True)
class Stream:
    shards: Sequence[Shard]
    identity: str
    """A digest of all that the examples depend on, apart from the shards."""
    window: int = DEFAULT_WINDOW
    """The number of examples that are shuffled together."""
    holds_blocks: bool = False
    """Whether its examples are full blocks of joined documents."""

    @property
    def last_shard(self) -> Shard:
        """It is last in every epoch, shuffled or not. So sampling it does not make a resume read a finished shard."""
        return self.shards[-1]


@dataclass(frozen=True, kw_only=True)
class StreamData(Data):
    """Streams by name, mixed by weight. `dataset` is a few of their examples, for the checks that precede training."""

    streams: dict[str, Stream]
    interleaving: Interleaving


class StreamSample:
    """The first examples of a stream's last shard that has any. They are read only if something asks for them."""

    def __init__(self, stream: Stream, name: str) -> None:
        self._stream, self._name = stream, name

    def __len__(self) -> int:
        return len(self._examples)

    def __getitem__(self, index: int) -> Any:
        return self._examples[index]

    @functools.cached_property
    def _examples(self) -> list[Any]:
        for shard in reversed(self._stream.shards):
            examples = (example for example, _ in shard.read(None, verify=True) if example is not None)
            if sample := list(itertools.islice(examples, _SAMPLED_EXAMPLES)):
                return sample
        raise UsageError(f"{self._name} has no examples.")

"""A checkpoint's stream.json: each stream's cursor, and the shards that the cursor refers to."""

import json
import logging
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict
from typing import Any, NamedTuple

from engines.checkpoint.resuming import Checkpoint
from engines.data.stream import Shard, Stream
from engines.data.stream_reader import Cursor
from engines.errors import DamagedData, UsageError
from engines.settings import Settings
from engines.trainer.changes import DATA, Change, is_allowed

logger = logging.getLogger(__name__)

FILE_NAME = "stream.json"

_NAMED_SHARDS = 3
_REQUESTS_AT_ONCE = 32


class Resumed(NamedTuple):
    """What a checkpoint says of one of the run's streams."""

    number: int | None = None
    """The stream's place among the checkpoint's, or None if no cursor there applies to it."""
    cursor: Any = None
    difference: str | None = None
    """How its shards have changed."""


def content(streams: Mapping[str, Stream], cursors: Sequence[Cursor], settings: Settings) -> bytes:
    records = [
        {
            "name": name,
            "order": _order(stream, settings),
            "cursor": asdict(cursor),
            "shards": [[shard.name, shard.known_version(), shard.modified] for shard in stream.shards],
        }
        for (name, stream), cursor in zip(streams.items(), cursors, strict=True)
    ]
    return json.dumps(records).encode()


def compare(checkpoint: Checkpoint, streams: Mapping[str, Stream], settings: Settings) -> list[Resumed]:
    """Streams are matched by name. Where the names differ, as they do when a corpus moves, it is by their order."""
    has_streams = FILE_NAME in checkpoint.manifest.files
    records = json.loads((checkpoint.path / FILE_NAME).read_bytes()) if has_streams else []
    names = [record["name"] for record in records]
    resumed = []
    for place, (name, stream) in enumerate(streams.items()):
        if name in names:
            resumed.append(_compare(names.index(name), records, stream, settings))
        elif len(names) == len(streams) and names[place] not in streams:
            resumed.append(_compare(place, records, stream, settings))
        else:
            resumed.append(Resumed(difference=f"the stream {name} is new"))
    return resumed


def _compare(number: int, records: Sequence[Mapping[str, Any]], stream: Stream, settings: Settings) -> Resumed:
    record = records[number]
    were, are = [name for name, *_ in record["shards"]], [shard.name for shard in stream.shards]
    if were != are:
        gone, new = sorted(set(were) - set(are)), sorted(set(are) - set(were))
        found = [f"{_listed(names)} {fate}" for names, fate in ((gone, "went missing"), (new, "appeared")) if names]
        return Resumed(difference=" and ".join(found) or f"the shards of {record['name']} are in another order")
    _, versions, times = zip(*record["shards"], strict=True)
    difference = _other_versions(stream.shards, versions, settings) or _other_times(stream.shards, times)
    if record["order"] != _order(stream, settings):
        return Resumed(difference=difference)
    return Resumed(number, record["cursor"], difference)


def _other_versions(shards: Sequence[Shard], versions: Sequence[str | None], settings: Settings) -> str | None:
    recorded = [(shard, version) for shard, version in zip(shards, versions, strict=True) if version is not None]
    changed = [shard.name for shard, version in recorded if shard.version and not shard.has_version(version)]
    unlisted = [(shard, version) for shard, version in recorded if not shard.version]
    try:
        with ThreadPoolExecutor(_REQUESTS_AT_ONCE) as pool:
            are_same = list(pool.map(lambda pair: pair[0].has_version(pair[1]), unlisted))
    except DamagedData as error:
        if not is_allowed(settings, Change.of(DATA)):
            raise UsageError(f"{error} To resume without comparing it, pass --resume_with_changes data.") from error
        return str(error).removesuffix(".")
    changed += [shard.name for (shard, _), is_same in zip(unlisted, are_same, strict=True) if not is_same]
    return f"{_listed(changed)} changed" if changed else None


def _other_times(shards: Sequence[Shard], times: Sequence[str | None]) -> str | None:
    """A copy of the corpus gives all its files new times. An edit gives them only to some."""
    touched = [shard.name for shard, time in zip(shards, times, strict=True) if time != shard.modified]
    if not touched:
        return None
    if len(touched) < sum(shard.modified is not None for shard in shards):
        return f"{_listed(touched)} changed in modification time, though not in size"
    logger.warning(
        "Since the checkpoint, %s got another modification time but kept the same size, as a copy would. Only the "
        "shards that were being read are compared row by row.",
        _listed(touched),
    )
    return None


def _order(stream: Stream, settings: Settings) -> dict[str, Any]:
    """All that a cursor's meaning depends on, apart from the shards."""
    return {"identity": stream.identity, "window": stream.window, "seed": settings.seed, "shuffle": settings.shuffle}


def _listed(shards: Sequence[str]) -> str:
    more = f" and {len(shards) - _NAMED_SHARDS:,} more" if len(shards) > _NAMED_SHARDS else ""
    return f"the {'shard' if len(shards) == 1 else 'shards'} {', '.join(shards[:_NAMED_SHARDS])}{more}"

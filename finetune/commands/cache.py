"""`finetune cache`: list or clean the token cache."""

import json
from collections.abc import Sequence
from dataclasses import dataclass
from datetime import datetime
from typing import TYPE_CHECKING, Any, Literal

from engines.errors import UsageError
from engines.options import check_options, option
from engines.system.terminal import printable
from finetune.flags import parsing
from finetune.inputs.rows import counted, listed

if TYPE_CHECKING:
    from finetune.inputs.cache.cleaning import CacheItem

_USAGE = "finetune cache [list | clean]"
_CLEAN = "clean (always removes abandoned builds, damaged tables, and stale hashes and locks)"
_CLEAN_FLAGS = ("older_than_days", "max_gigabytes", "outdated", "all", "dry_run")
_SECONDS_PER_DAY = 24 * 60 * 60


@dataclass(frozen=True, kw_only=True)
class CacheJob:
    """List the tables of tokenised data, or remove some. What a live run builds or uses is never removed."""

    examples = """
        finetune cache
        finetune cache clean --older_than_days 30 --dry_run
        finetune cache clean --outdated --max_gigabytes 50
    """

    action: Literal["list", "clean"] = option("list", "What to do. It may be given as the first word.", group="cache")
    cache_dir: str | None = option(None, "The --cache_dir that the jobs were given.", group="cache")
    json: bool = option(False, "Print what is listed or removed as JSON.", group="cache")

    older_than_days: float | None = option(
        None, "Remove the tables that have not been used for this long.", group=_CLEAN, at_least=0
    )
    max_gigabytes: float | None = option(
        None, "Remove the least recently used tables until the cache is no larger.", group=_CLEAN, at_least=0
    )
    outdated: bool = option(False, "Remove the tables that another version of ds-finetune built.", group=_CLEAN)
    all: bool = option(False, "Remove everything.", group=_CLEAN)
    dry_run: bool = option(False, "Only show what would be removed.", group=_CLEAN)

    def __post_init__(self) -> None:
        check_options(self)
        # 0 is a value, though it equals False.
        given = [flag for flag in _CLEAN_FLAGS if getattr(self, flag) is not None and getattr(self, flag) is not False]
        if given and self.action != "clean":
            raise UsageError(f"--{given[0]} is a flag of `finetune cache clean`.")


def main(argv: Sequence[str]) -> None:
    job = parsing.parse(CacheJob, parsing.name_positionals(argv, "action"), prog=_USAGE)
    # These import numpy and the Hub's client, which `--help` and a mistyped flag should not wait for.
    from finetune.inputs.cache.cleaning import list_items
    from finetune.inputs.cache.store import Cache

    folder = Cache(job.cache_dir).folder
    items = list_items(folder)
    if job.action == "clean":
        _clean(job, items, printable(str(folder)))
    elif job.json:
        print(json.dumps([_as_json(item) for item in items if _is_shown(item)], indent=2))
    else:
        _print_items(items)
        print(f"{printable(str(folder))} holds {_summary(items)}.")
        if leftovers := [item for item in items if item.state in ("abandoned", "damaged") and _is_shown(item)]:
            print(f"`finetune cache clean` would free {_size(sum(item.size for item in leftovers))}.")


def _clean(job: CacheJob, items: list["CacheItem"], folder: str) -> None:
    from finetune.inputs.cache.cleaning import Cleaning

    cleaning = Cleaning(
        everything=job.all,
        outdated=job.outdated,
        max_age_seconds=None if job.older_than_days is None else job.older_than_days * _SECONDS_PER_DAY,
        max_size=None if job.max_gigabytes is None else job.max_gigabytes * 1e9,
        is_dry_run=job.dry_run,
    )
    due = dict(cleaning.run(items))
    removed = [item for item, is_removed in due.items() if is_removed]
    busy = [item for item, is_removed in due.items() if not is_removed and _is_shown(item)]
    if job.json:
        result = {"removed": list(map(_as_json, removed)), "kept_in_use": list(map(_as_json, busy))}
        print(json.dumps({"dry_run": job.dry_run, **result}, indent=2))
        return
    _print_items(removed)
    print(f"{'Would remove' if job.dry_run else 'Removed'} {_summary(removed)}.")
    if busy:
        print(f"Live runs build or use {_summary(busy)} more, which must stay.")
    left = [item for item in items if not due.get(item)]
    print(f"{folder} {'would then hold' if job.dry_run else 'now holds'} {_summary(left)}.")


def _is_shown(item: "CacheItem") -> bool:
    """Hashes and locks take next to no space."""
    return item.kind in ("table", "partial")


def _print_items(items: Sequence["CacheItem"]) -> None:
    rows = [_cells(item) for item in items if _is_shown(item)]
    if not rows:
        return
    rows.insert(0, ("TABLE", "SIZE", "ROWS", "LAST USED", "STATE", "SOURCE"))
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for row in rows:
        cells = (f"{cell:{side}{width}}" for cell, side, width in zip(row, "<>><<<", widths, strict=True))
        print("  ".join(cells).rstrip())


def _cells(item: "CacheItem") -> tuple[str, ...]:
    state = {"table": "in use", "partial": "being built"}[item.kind] if item.is_busy else item.state
    rows = "" if item.rows is None else f"{item.rows:,}"
    # A file's name may hold line ends and escape codes.
    sources = printable(" ".join(listed(item.sources, 2).splitlines()))
    return item.path.name[:12], _size(item.size), rows, f"{_last_used(item):%Y-%m-%d %H:%M}", state, sources


def _as_json(item: "CacheItem") -> dict[str, Any]:
    return {
        "path": str(item.path),
        "kind": item.kind,
        "state": item.state,
        "in_use": item.is_busy,
        "bytes": item.size,
        "rows": item.rows,
        "sources": item.sources,
        "last_used": _last_used(item).isoformat(timespec="seconds"),
    }


def _last_used(item: "CacheItem") -> datetime:
    return datetime.fromtimestamp(item.last_used).astimezone()


def _summary(items: Sequence["CacheItem"]) -> str:
    tables = counted(sum(item.kind == "table" for item in items), "table")
    partial = sum(item.kind == "partial" for item in items)
    builds = f" and {counted(partial, 'unfinished build')}" if partial else ""
    return f"{tables}{builds} ({_size(sum(item.size for item in items))})"


def _size(size: int) -> str:
    unit, name = next((pair for pair in ((1e12, "TB"), (1e9, "GB"), (1e6, "MB")) if size >= pair[0]), (1e3, "kB"))
    return f"{size / unit:,.1f} {name}"

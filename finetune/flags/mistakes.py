"""Collects all that is wrong with a command line and its config file, so that one error can list it."""

from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import contextmanager

from engines.errors import UsageError
from finetune.flags.suggestions import normalised, suggestion

_MOST_LISTED = 100
_LAUNCHER_OPTIONS = ("num_gpus", "gpus", "nproc_per_node", "num_processes", "nnodes", "num_nodes", "master_port")


class WrongFlags(UsageError):
    """`count` tells which of several jobs a command suits best."""

    def __init__(self, message: str, count: int = 1) -> None:
        super().__init__(message)
        self.count = count


class Mistakes:
    """`known` are the command's flags. `jobs_with` gives the names of the jobs that have a flag."""

    def __init__(self, known: Collection[str], prog: str, jobs_with: Callable[[str], Sequence[str]] | None) -> None:
        self._known, self._prog, self._jobs_with = known, prog, jobs_with
        self._lines: list[str] = []
        self._count = 0
        self._needs_help = False
        self.way_out: str | None = None
        """A last line, in place of the pointer to `--help`."""

    def add(self, line: str) -> None:
        self._count += 1
        if len(self._lines) < _MOST_LISTED:
            self._lines.append(line)

    @contextmanager
    def collecting(self) -> Iterator[None]:
        """Note a `UsageError` of the block, and go on after it."""
        try:
            yield
        except UsageError as error:
            for line in str(error).splitlines():
                self.add(line)

    def unknown_key(self, key: str, where: object, known: Collection[str] | None = None) -> None:
        self.add(f"{where}: unknown setting {key!r:.200}.{self._advice(key, '', known)}")

    def unknown_words(self, unknown: Sequence[str], words: Sequence[str]) -> None:
        """`unknown` are those of the command line's `words` that argparse left over, with their values."""
        place, follows_mistake, flags = 0, False, set()
        for word in words:
            if place == len(unknown) or word != unknown[place]:
                follows_mistake = False
                continue
            flag = word.partition("=")[0]
            if _is_flag(word) and flag not in flags:
                flags.add(flag)
                self.add(f"unknown flag {flag:.200}.{self._advice(flag, '--')}")
            elif not _is_flag(word) and not follows_mistake:
                self._needs_help = True
                self.add(f"{word!r:.200} belongs to no flag.")
            place, follows_mistake = place + 1, True

    def raise_any(self) -> None:
        if not self._count:
            return
        see = [f"See `{self._prog} --help`."] if self._needs_help else []
        if self.way_out:
            see = [self.way_out]
        if self._count == 1:
            raise WrongFlags(" ".join([*self._lines, *see]))
        more = [f"And {self._count - _MOST_LISTED:,} more."] if self._count > _MOST_LISTED else []
        lines = "\n  ".join([f"there are {self._count:,} problems with the flags:", *self._lines, *more])
        raise WrongFlags("\n".join([lines, *see]), self._count)

    def _advice(self, name: str, prefix: str, known: Collection[str] | None = None) -> str:
        if len(self._lines) == _MOST_LISTED:
            return ""
        known, flag = self._known if known is None else known, normalised(name)
        advice = suggestion(name, known, prefix)
        if self._jobs_with is not None and flag not in known:
            if jobs := self._jobs_with(flag):
                advice = f" It is a flag of {', '.join(f'`finetune {job}`' for job in jobs)}.{advice}"
            elif flag in _LAUNCHER_OPTIONS and not advice:
                advice = " It is an option of the launcher, and goes before the job's name."
        self._needs_help |= not advice
        return advice


def _is_flag(word: str) -> bool:
    """A word processor turns two hyphens into a dash. A negative number is a value."""
    name = word.lstrip("-\N{EN DASH}\N{EM DASH}")
    return name != word and (word.startswith("--") or name[:1].isalpha())

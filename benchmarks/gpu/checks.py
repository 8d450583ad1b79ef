"""The parts `check` and `ranks`: each test that is marked `gpu` is a case."""

import io
import os
import tempfile
from contextlib import redirect_stdout
from functools import partial
from pathlib import Path
from typing import Any

from benchmarks.gpu.folder import ROOT
from benchmarks.gpu.runner import CaseFailed, CaseSkipped, KitCase, Note

_FILES = [f"tests/runs/gpu/test_{name}.py" for name in ("gpu", "preference", "large_models", "long_sequences")]
_RANKS_TEST = "test_two_ranks_on_one_gpu"


class _Listener:
    """A pytest plugin that records the tests, their failures and their skips."""

    def __init__(self) -> None:
        self.tests: list[str] = []
        self.failures: list[str] = []
        self.skips: list[str] = []

    def pytest_itemcollected(self, item: Any) -> None:
        self.tests.append(item.nodeid)

    def pytest_exception_interact(self, call: Any) -> None:
        # A module that cannot be imported is reported with its whole traceback.
        error = call.excinfo.value.__cause__ or call.excinfo.value
        self.failures.append(f"{type(error).__name__}: {error}")

    def pytest_runtest_logreport(self, report: Any) -> None:
        if report.skipped:
            self.skips.append(report.longrepr[2].removeprefix("Skipped: "))


def collect(note: Note) -> None:
    """List the tests. This is a case too, because importing the tests changes the process."""
    note(tests=_pytest(*_FILES, "--collect-only").tests)


def cases(tests: list[str]) -> list[KitCase]:
    return [
        KitCase(_case_name(test), partial(_run_test, test), expected_seconds=30, shares_the_gpu=True) for test in tests
    ]


def _case_name(test: str) -> str:
    name = test.rpartition("::")[2]
    return f"{'ranks' if name.startswith(_RANKS_TEST) else 'check'}/{name.removeprefix('test_')}"


def _run_test(test: str, note: Note) -> None:
    if skips := _pytest(test).skips:
        raise CaseSkipped(skips[0])


def _pytest(target: str, *more: str) -> _Listener:
    import pytest

    os.chdir(ROOT)
    # The machine's own plugins are no part of the test, and the case has a time-out and a fault handler already.
    os.environ["PYTEST_DISABLE_PLUGIN_AUTOLOAD"] = "1"
    plugins = ["-p", "pytest_timeout", "-p", "no:cacheprovider", "-p", "no:faulthandler", "--timeout=0"]
    listener = _Listener()
    with redirect_stdout(io.StringIO()) as printed:
        base = Path(tempfile.mkdtemp(), "pytest")
        words = [target, "-m", "gpu", "-q", "--tb=short", "--disable-warnings", f"--basetemp={base}", *plugins, *more]
        status = pytest.main(words, [listener])
    if status:
        # In one write, since other tests write to the same log.
        print(f"\n===== {target} failed\n{printed.getvalue()}")
        raise CaseFailed(listener.failures[0] if listener.failures else f"pytest ended with {status!r}")
    return listener

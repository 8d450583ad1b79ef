import gc
import logging
import os
import subprocess
import tempfile
from contextlib import ExitStack
from pathlib import Path

import pytest

from tests.support import ranks
from tests.support.hosts import two_hosts
from tests.support.startup import sitecustomize

# Before any test imports `datasets`, and inherited by every process that a test starts.
_CACHE = tempfile.TemporaryDirectory(prefix="finetune-test-cache-")
os.environ["HF_DATASETS_CACHE"] = _CACHE.name
# The tests run two at a time, and their models are too small to gain from threads.
os.environ["OMP_NUM_THREADS"] = "1"
os.environ["PYTHONPATH"] = os.pathsep.join(
    filter(None, [str(Path(sitecustomize.__file__).parent), os.environ.get("PYTHONPATH")])
)
# A test gives the same result on a machine with a GPU. One that is marked `gpu` reaches it through its ranks.
ranks.hide_gpus()


@pytest.fixture(scope="session")
def shared_data():
    """The folder of public data sets, which is not part of the repository."""
    folder = os.environ.get("FINETUNE_TEST_DATA")
    if not folder:
        pytest.skip("FINETUNE_TEST_DATA is not set")
    return Path(folder).resolve()


@pytest.fixture(autouse=True)
def _console_as_it_was():
    """A command that runs in this process takes over the packages' loggers, which `caplog` needs."""
    yield
    for name in ("engines", "finetune"):
        logger = logging.getLogger(name)
        logger.handlers, logger.propagate = [], True
        logger.setLevel(logging.NOTSET)


@pytest.fixture
def hosts():
    with ExitStack() as made:
        try:
            pair = made.enter_context(two_hosts())
        except (FileNotFoundError, subprocess.CalledProcessError):
            pytest.skip("network namespaces cannot be made here")
        yield pair


def pytest_collection_finish():
    """Every full collection of garbage would walk through all the libraries' objects."""
    gc.freeze()


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not ranks.IS_REHEARSAL and not ranks.gpu_count():
        pytest.skip("no CUDA device")


def pytest_unconfigure():
    _CACHE.cleanup()

"""What every Python process that the tests start runs first. conftest.py puts this folder on PYTHONPATH."""

import atexit
import gc
import os
import sys

# What `finetune` does for itself, for the launchers and scripts too: otherwise a quarter of their short lives would go
# on looking for garbage among the libraries' objects.
gc.set_threshold(*gc.get_threshold()[:2], 1000)
atexit.register(gc.freeze)

# These packages then seem not to be installed.
sys.modules.update(dict.fromkeys(os.environ.get("FINETUNE_TEST_ABSENT", "").split()))

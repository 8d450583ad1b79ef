"""The runs of which tests/runs/releases holds a checkpoint under their name. They must stay as they are."""

import json
from pathlib import Path

import datasets

import engines
from engines.data.mixture import Mixture
from tests.support import layouts, preferences

FROZEN = Path(__file__).parents[1] / "runs/releases"


def train(name, layout, folder, settings, extras=None, base=FROZEN / "version-2/base"):
    """Call this on every rank."""
    recipe = json.loads((FROZEN / "version-1/recipe.json").read_text())
    model, rows = engines.Pretrained(base), recipe["rows"]
    settings = recipe["settings"] | {"eval_steps": None, "metric_for_best_model": None, "output_dir": folder} | settings
    if name == "dpo":
        ids = [row["input_ids"] for row in rows]
        pairs = [{"prompt_ids": ids[n][:3], "chosen_ids": ids[n - 1], "rejected_ids": ids[n - 2]} for n in range(10)]
        preferences.train_on(layout, model, pairs, extras, **settings)
        return
    if name == "mixture":
        rows = Mixture({"large": rows[:7], "small": rows[7:]}, [1, 2])
    if name == "stream":
        rows = datasets.Dataset.from_list(rows).to_iterable_dataset(num_shards=5)
    layouts.train_on(layout, model, rows, extras, **settings)

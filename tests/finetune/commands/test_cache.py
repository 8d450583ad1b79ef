"""`finetune cache` removes what it is asked to, and never what is live or what it did not write."""

import gc
import json
import os
import subprocess
import sys
import time

import pytest

from engines.errors import UsageError
from finetune.commands import cache as command
from finetune.inputs.cache import store
from finetune.inputs.cache.store import Cache
from finetune.inputs.cache.table import Chunk

COLUMNS = {"ids": "<u2"}
DAY = 24 * 60 * 60


@pytest.fixture
def run(tmp_path, capsys):
    def run(*words):
        command.main([*map(str, words), "--cache_dir", str(tmp_path)])
        printed = capsys.readouterr().out
        return json.loads(printed) if "--json" in words else printed

    return run


@pytest.fixture
def table(tmp_path, monkeypatch):
    """Opens the 200 kB table of a data file, and calls `meanwhile` if it has to be built."""
    monkeypatch.setattr(store, "_CLOCK_TICK_SECONDS", -1)

    def table(name, meanwhile=lambda: None):
        def build(writer):
            writer.append(Chunk.of([{"ids": [7] * 50_000}] * 2, COLUMNS))
            meanwhile()
            return {}

        if not (tmp_path / name).exists():
            (tmp_path / name).write_text(name)
        return Cache(str(tmp_path)).table({}, COLUMNS, build, files=[tmp_path / name])

    return table


def names(items):
    return [item["sources"][0].rpartition("/")[2] for item in items if item["kind"] == "table"]


def test_tables_are_listed_by_last_use_and_removed_by_version_age_and_size(run, table, tmp_path, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(store, "code_digest", lambda: "of another version")
        table("other")
    for days, name in ((40, "reused"), (35, "old"), (20, "older\x1b[2J"), (10, "recent")):
        os.utime(table(name).folder / "table.json", (0, time.time() - days * DAY))
    table("reused").select("a hold-out", lambda: [[True, False]])
    listing = run("--json")
    assert names(listing) == ["reused", "other", "recent", "older\x1b[2J", "old"]
    assert [(item["rows"], round(item["bytes"], -4)) for item in listing] == [(2, 200_000)] * 5
    assert "\x1b" not in run()
    assert "holds 5 tables (1.0 MB)" in run("list")

    before = sorted(tmp_path.rglob("*"))
    assert "Would remove 5 tables" in run("clean", "--all", "--dry_run")
    assert sorted(tmp_path.rglob("*")) == before
    assert names(run("clean", "--json")["removed"]) == []
    assert names(run("clean", "--outdated", "--json")["removed"]) == ["other"]
    assert names(run("clean", "--older_than_days", 30, "--json")["removed"]) == ["old"]
    assert names(run("clean", "--max_gigabytes", 0.0005, "--json")["removed"]) == ["older\x1b[2J"]
    assert "now holds 0 tables" in run("clean", "--all")
    assert not any((tmp_path / "ds-finetune").iterdir())


def test_what_is_in_use_or_being_built_stays(run, table):
    used, results = table("used").first(1), []
    built = table("built", meanwhile=lambda: results.append(run("clean", "--all", "--json")))
    assert sorted(item["kind"] for item in results[0]["kept_in_use"]) == ["partial", "table"]
    assert len(used[0]["ids"]) == len(built[0]["ids"]) == 50_000
    del used
    gc.collect()
    assert names(run("clean", "--max_gigabytes", 0, "--json")["removed"]) == ["used"]
    assert "in use" in run()


def test_leftovers_go_and_what_others_wrote_stays(run, table, tmp_path):
    folder, kept = tmp_path / "ds-finetune", table("kept").folder
    table("abandoned").folder.rename(folder / f"{'a' * 32}.partial")
    (table("damaged").folder / "table.json").write_text("{")
    (tmp_path / "damaged").unlink()
    (tmp_path / "abandoned").write_text("changed")
    run("clean")
    assert sorted(path.suffix for path in folder.iterdir()) == ["", ".digest"]

    (kept / "notes.txt").touch()
    (folder / "README").touch()
    (folder / ("b" * 32)).mkdir()
    (folder / ("c" * 32)).symlink_to(table("linked").folder.rename(tmp_path / "elsewhere"))
    run("clean", "--all")
    assert {path.name for path in folder.iterdir()} == {kept.name, "README", "b" * 32, "c" * 32}
    assert (kept / "digests").exists()
    assert (tmp_path / "elsewhere" / "digests").exists()


def test_a_flag_that_removes_needs_the_word_clean(run):
    with pytest.raises(UsageError, match="--max_gigabytes is a flag of `finetune cache clean`"):
        run("--max_gigabytes", 0)


def test_the_command_needs_neither_torch_nor_a_cache(tmp_path):
    script = "import sys, finetune.cli; sys.exit(finetune.cli.main(sys.argv[1:]) or 'torch' in sys.modules)"
    subprocess.run([sys.executable, "-c", script, "cache", "clean", "--cache_dir", tmp_path], check=True)
    assert not any(tmp_path.iterdir())

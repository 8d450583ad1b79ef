"""Shards on a web server that fails in the usual ways."""

import random

import fsspec
import pytest

from engines.errors import DamagedData, UsageError
from engines.system.urls import shown_command
from finetune.inputs.streaming import files
from tests.support.streams import documents, examples_of, read, write_shard


@pytest.mark.parametrize("name", ["a.jsonl", "a.jsonl.zst", "a.parquet"])
@pytest.mark.parametrize("kind", ["ranges", "no ranges", "no ranges and no length"])
def test_reading_goes_on_from_the_byte_reached(name, kind, server, shards, tmp_path):
    path = write_shard(tmp_path / name, documents(40))
    server.takes_ranges, server.sends_length = kind == "ranges", "length" not in kind
    (shard,) = shards(f"{server.url}/{name}")
    server.requests.clear()
    server.faults = [("drop", 30), 503, 429, ("drop", 70), 500]
    server.drops_after = 100 if server.takes_ranges else None
    assert examples_of(shard) == examples_of(*shards(path))
    if server.takes_ranges:
        assert [request.start for request in server.requests[:7]] == [0, 30, 30, 30, 100, 100, 200]


def test_a_stall_is_retried_and_a_lasting_failure_names_the_shard(server, shards, tmp_path, monkeypatch):
    path = write_shard(tmp_path / "a.jsonl", documents(20))
    missing, shard = shards(f"{server.url}/missing.jsonl", f"{server.url}/a.jsonl")
    server.faults = [("stall", 50)]
    assert examples_of(shard) == examples_of(*shards(path))
    with pytest.raises(DamagedData, match=r"missing\.jsonl cannot be read: the server answers 404"):
        read(missing)
    monkeypatch.setattr(files, "PATIENCE_SECONDS", 0.02)
    server.faults = [("drop", 50), *[503] * 100]
    with pytest.raises(DamagedData, match=r"a\.jsonl cannot be read at byte 50: the server answers 503"):
        read(shard)


def test_a_shard_that_changes_on_the_server_is_named(server, shards, tmp_path):
    path = write_shard(tmp_path / "a.jsonl", documents(20))
    (shard,) = shards(f"{server.url}/a.jsonl")
    position, version = read(shard)[3][1], shard.known_version()
    write_shard(tmp_path / "last.jsonl", documents(2))
    for status, requests in ((None, []), (403, [("a.jsonl", 0, 1)])):
        same, _ = shards(f"{server.url}/a.jsonl", f"{server.url}/last.jsonl")
        server.requests.clear()
        server.refuses_head_with = status
        assert same.has_version(version)
        assert (same.known_version(), server.requests) == (version, requests)

    write_shard(path, [*documents(19), {"text": "After the position."}])
    with pytest.raises(DamagedData, match=r"a\.jsonl has changed"):
        read(shard)
    (resumed,) = shards(f"{server.url}/a.jsonl")
    assert not resumed.has_version(version)
    assert read(resumed, position, verify=False) == read(resumed)[3:]


def test_parquet_is_fetched_only_where_it_is_needed(server, shards, tmp_path):
    noise = random.Random(0)
    rows = [{"text": noise.randbytes(8).hex(), "image": noise.randbytes(5000)} for _ in range(400)]
    path = write_shard(tmp_path / "a.parquet", rows, row_group_size=40)
    (shard,) = shards(f"{server.url}/a.parquet")

    def ranges(start):
        server.requests.clear()
        return read(shard, start), [request for request in server.requests if request.start > 0]

    whole, fetched = ranges(None)
    assert sum(request.end - request.start for request in fetched) < path.stat().st_size / 10
    rest, fetched_again = ranges(whole[-5][1])
    assert rest == whole[-5:]
    assert len(fetched_again) == len(fetched) - 8


def test_ranges_ask_for_nothing_and_globs_read_the_index_page(server, shards, tmp_path):
    for name in ("s-08.jsonl", "s-09.jsonl", "s-10.jsonl", "README.md"):
        write_shard(tmp_path / "corpus" / name, documents(2, name))
    for pattern in ("s-{08..10}.jsonl", "*.jsonl", ""):
        listed = shards(f"{server.url}/corpus/{pattern}")
        assert [shard.name for shard in listed] == ["s-08.jsonl", "s-09.jsonl", "s-10.jsonl"]
    assert server.requested() == {"corpus/s-10.jsonl"}


def test_a_delta_table_is_refused_as_it_is_on_a_disk(server, shards, tmp_path):
    write_shard(tmp_path / "table/part-0.parquet", documents(2))
    write_shard(tmp_path / "table/_delta_log/0.json", [{"remove": {"path": "part-0.parquet"}}])
    with pytest.raises(UsageError, match="table/ is a Delta table"):
        shards(f"{server.url}/table/")


def test_a_missing_backend_gives_the_command_that_installs_it(shards, monkeypatch):
    def missing(protocol):
        raise ImportError(protocol)

    monkeypatch.setattr(fsspec, "get_filesystem_class", missing)
    with pytest.raises(UsageError, match=r"pip install 'ds-finetune\[s3\]'"):
        shards("s3://bucket/corpus/")


def test_a_recorded_command_hides_the_credentials_of_data_alone():
    url, template = "https://me:secret@host/a.jsonl?signature=secret", "See https://host/?page=1"
    shown = shown_command(["--train_file", url, "--datasets", f'{{"file": "{url}"}}', "--chat_template", template])
    assert "secret" not in shown
    assert shown.count("https://***@host/a.jsonl?***") == 2
    assert template in shown

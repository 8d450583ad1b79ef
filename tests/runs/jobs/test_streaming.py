"""`finetune clm --streaming`, against a loopback server that stands in for a web server, S3 and the Hub."""

import functools
import json
import os
import shutil
import sys

import pytest

from engines.errors import DamagedData, UsageError
from finetune import cli
from finetune.inputs.clm import streams
from finetune.inputs.clm.examples import load_clm_examples
from finetune.inputs.clm.options import ClmDataOptions
from tests.support import tiny
from tests.support.clm_job import ROOT
from tests.support.file_server import serving
from tests.support.ranks import on_ranks
from tests.support.reference import assert_same_curve
from tests.support.runs import assert_identical, contents, history, saved_steps
from tests.support.streams import as_lists, documents, examples_of, shards_of, write_shard

SHARDS, WINDOW = 13, 16
CARD = """---
configs:
- {config_name: default, data_files: [{split: train, path: data/train-*}, {split: validation, path: data/valid*}]}
- {config_name: small, data_files: [{split: train, path: data/train-0*}, {split: test, path: data/train-1*}]}
- {config_name: filtered, data_files: data/train-*, columns: [id]}
---
"""
RUN = ["--streaming", "--global_batch_size", 8, "--max_steps", 8, "--save_steps", 6, "--max_length", 128]
RUN += ["--learning_rate", 1e-3, "--adam_epsilon", 1e-4, "--bf16", "false", "--sample_answers", 0]


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return tiny.save_causal_lm(tmp_path_factory.mktemp("model"))


def finetune(*argv):
    """With windows so small that a few steps finish several shards."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(streams, "_MAX_WINDOW", WINDOW)
        return cli.main(list(map(str, argv)))


def write_corpus(folder):
    return [write_shard(folder / f"s-{number:02}.jsonl.gz", documents(6, number)) for number in range(SHARDS)]


def test_a_run_on_a_failing_server_is_the_same_on_any_ranks_and_resumes_on_others(model, tmp_path, capfd):
    write_corpus(tmp_path / "corpus")
    job = ["clm", "--model_name_or_path", model, *RUN]
    assert finetune(*job, "--train_file", tmp_path / "corpus", "--output_dir", tmp_path / "local") == 0
    with serving(tmp_path / "corpus") as server:
        server.drops_after = 50
        url = server.url.replace("://", "://me:secret@") + "/s-{00..12}.jsonl.gz?signature=secret"
        remote = ["--train_file", url, "--output_dir", tmp_path / "remote"]
        assert on_ranks(2, finetune, *job, *remote) == [0, 0]
        assert_same_curve(history(tmp_path / "remote"), history(tmp_path / "local"))

        resume = ["--resume_from_checkpoint", tmp_path / "remote/checkpoint-6", "--output_dir", tmp_path / "resumed"]
        assert finetune("clm", *resume) == 2
        server.requests.clear()
        assert finetune("clm", *resume, "--train_file", url) == 0
        (record,) = json.loads((tmp_path / "remote/checkpoint-6/stream.json").read_text())
        finished = sum(turn // 4 for turn, _ in record["cursor"]["starts"])
        assert finished >= 4
        assert len(server.requested()) <= SHARDS - finished

        # The resumed run never opened this shard, and its checkpoint still knows the version.
        name = min({name for name, version, _ in record["shards"] if version} - server.requested())
        again = ["clm", "--resume_from_checkpoint", tmp_path / "resumed/checkpoint-8", "--train_file", url]
        write_shard(tmp_path / "corpus" / name, documents(6, "other"))
        assert finetune(*again, "--output_dir", tmp_path / "changed") == 2
        (tmp_path / "corpus" / name).unlink()
        assert finetune(*again, "--output_dir", tmp_path / "missing") == 2
        assert finetune(*again, "--output_dir", tmp_path / "missing", "--resume_with_changes", "data") == 0
    assert_same_curve(history(tmp_path / "resumed"), history(tmp_path / "local"))
    output = "".join(capfd.readouterr())
    assert f"the shard {name} changed" in output
    assert "To resume without comparing it" in output
    assert "credentials are never recorded" in output
    assert "secret" not in output
    assert not any(b"secret" in content for content in contents(tmp_path / "remote").values())


def test_a_bad_row_stops_the_run_with_a_checkpoint_and_there_are_two_ways_on(model, tmp_path, capfd):
    paths = write_corpus(tmp_path / "corpus")
    job = ["clm", "--model_name_or_path", model, *RUN, "--train_file", tmp_path / "corpus", "--shuffle", "false"]
    assert finetune(*job, "--output_dir", tmp_path / "whole") == 0
    write_shard(paths[7], [*documents(6, 7)[:2], "{", *documents(6, 7)[3:]])
    assert finetune(*job, "--output_dir", tmp_path / "repaired") == 2
    assert "s-07.jsonl.gz, line 3: not valid JSON" in capfd.readouterr().err
    assert saved_steps(tmp_path / "repaired") == [5]

    shutil.copytree(tmp_path / "repaired", tmp_path / "skipped")
    resume = ["clm", "--resume_from_checkpoint", "auto", "--output_dir"]
    os.utime(paths[0], (0, 0))
    assert finetune(*resume, tmp_path / "skipped", "--skip_bad_rows") == 2
    assert "the shard s-00.jsonl.gz changed in modification time" in capfd.readouterr().err
    copy = shutil.copytree(tmp_path / "corpus", tmp_path / "copy", copy_function=shutil.copy)
    assert finetune(*resume, tmp_path / "skipped", "--skip_bad_rows", "--train_file", copy) == 0
    assert "%) skipped as bad." in capfd.readouterr().err
    steps = zip(history(tmp_path / "skipped"), history(tmp_path / "whole"), strict=True)
    assert [ours["step"] for ours, whole in steps if ours["tokens"] != whole["tokens"]] == [6]

    write_shard(paths[7], documents(6, 7))
    assert finetune(*resume, tmp_path / "repaired") == 2
    assert "s-07.jsonl.gz changed" in capfd.readouterr().err
    assert finetune(*resume, tmp_path / "repaired", "--resume_with_changes", "data") == 0
    assert_identical(tmp_path / "repaired", tmp_path / "whole")


def test_streams_mix_by_weight_and_every_command_takes_them(model, tmp_path, capfd):
    write_corpus(tmp_path / "corpus")
    flags = ["--model_name_or_path", model, *RUN, "--train_weights", 3, 1, "--use_peft", "--group_texts"]
    flags += ["--train_file", tmp_path / "corpus", ROOT / "data/clm_train.jsonl", "--max_length", 256]
    flags += ["--validation_file", ROOT / "data/clm_validation.jsonl", "--max_steps", 2, "--sample_answers", 1]
    assert finetune("clm", *flags, "--output_dir", tmp_path / "run") == 0
    results = json.loads((tmp_path / "run/all_results.json").read_text())
    assert "corpus: 75.0% of the examples, 12 in all, with" in capfd.readouterr().out
    assert "eval_loss" in results
    assert finetune("export", tmp_path / "run", "--output_dir", tmp_path / "exported") == 0
    capfd.readouterr()
    for command in (["inspect", "clm"], ["prepare", "clm"]):
        assert finetune(*command, *flags) == 0
        assert "13 shards" in capfd.readouterr().out


def use_only(server_url, home, patch):
    """Point S3 and the Hub at the server. This process can then reach no other address."""
    import datasets
    from huggingface_hub import constants

    def refuse_others(event, arguments):
        if event in ("socket.getaddrinfo", "socket.connect"):
            host = arguments[0] if event == "socket.getaddrinfo" else arguments[1][0]
            assert host == "127.0.0.1", f"{host} was asked"

    sys.addaudithook(refuse_others)
    for name in ("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY", "HF_TOKEN"):
        patch.setenv(name, "dummy")
    for name in ("AWS_CONFIG_FILE", "AWS_SHARED_CREDENTIALS_FILE"):
        patch.setenv(name, str(home / "none"))
    patch.setenv("AWS_ENDPOINT_URL", server_url)
    patch.setenv("AWS_EC2_METADATA_DISABLED", "true")
    patch.setattr(constants, "ENDPOINT", server_url)
    patch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", server_url + "/{repo_id}/resolve/{revision}/{filename}")
    patch.setattr(constants, "HF_HUB_CACHE", str(home))
    patch.setattr(constants, "HF_HUB_DISABLE_TELEMETRY", True)
    patch.setattr(datasets.config, "HF_ENDPOINT", server_url)
    patch.setattr(datasets.config, "USE_PARQUET_EXPORT", False)
    patch.setattr(datasets.config, "HF_UPDATE_DOWNLOAD_COUNTS", False)


def read_from_s3_and_the_hub(folder):
    import datasets

    tokenizer, cache, repo = tiny.byte_tokenizer(), folder / "cache", folder / "someone/corpus"
    paths = [write_shard(repo / f"data/train-{number}.parquet", documents(9, number)) for number in range(3)]
    write_shard(repo / "data/validation-0.parquet", documents(4, "validation"))
    (repo / "README.md").write_text(CARD)
    expected = examples_of(*shards_of(tokenizer, cache, *paths))
    with serving(folder) as server, pytest.MonkeyPatch.context() as patch:
        use_only(server.url, cache, patch)
        options = ClmDataOptions(streaming=True, dataset_name=("someone/corpus",), max_length=24)
        examples = streams.load_clm_streams(options, tokenizer, model_limit=None, cache_dir=str(cache), seed=0)
        requested = {name.rpartition("/")[2] for name in server.requested()}
        assert requested == {"README.md", "train-2.parquet", "validation-0.parquet"}
        assert len(examples.validation) >= 4
        assert examples_of(*examples.streams.sources["corpus"].shards) == expected
        on_hub = functools.partial(shards_of, tokenizer, cache, dataset_name=("someone/corpus",))
        server.requests.clear()
        (shard,) = on_hub(dataset_config_name="small", dataset_revision="v1", dataset_validation_split="test[:2]")
        assert (shard.name, len(server.requested())) == ("train-0.parquet", 2)
        with pytest.raises(UsageError, match="takes a slice"):
            on_hub(dataset_train_split="train[:10%]")
        with pytest.raises(UsageError, match="sets `columns`, which --streaming does not apply"):
            on_hub(dataset_config_name="filtered")

        for url in ("hf://datasets/someone/corpus/data/train-*", "s3://someone/corpus/data/train-*"):
            shards = shards_of(tokenizer, cache, url)
            server.faults = [("drop", 10), 503]
            assert examples_of(*shards) == expected
        write_shard(paths[0], documents(9, "x"))
        with pytest.raises(DamagedData, match=r"s3://someone/corpus/data/train-0\.parquet has changed"):
            examples_of(shards[0])

        # `datasets` makes a row of each line of a text file.
        write_shard(folder / "lines/train.txt", ["One line.", "", "Another."])
        datasets.DatasetDict(train=datasets.Dataset.from_list(documents(5))).save_to_disk(folder / "saved")
        write_shard(folder / "json/train.jsonl.gz", documents(3))
        write_shard(folder / "csv/train.csv", ["text,id", "One row.,1"])
        for name in (str(folder / kind) for kind in ("lines", "saved", "json", "csv")):
            options = ClmDataOptions(dataset_name=(name,), max_length=24)
            cached = load_clm_examples(options, tokenizer, model_limit=None, cache_dir=str(cache), seed=0).train
            assert examples_of(*shards_of(tokenizer, cache, dataset_name=(name,))) == list(map(as_lists, cached))


def test_s3_and_datasets_give_the_examples_of_their_files(tmp_path):
    on_ranks(1, read_from_s3_and_the_hub, tmp_path)

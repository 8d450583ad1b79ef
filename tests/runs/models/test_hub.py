"""Models from a stand-in for the hub, on loopback, that can refuse or break any file."""

import hashlib
import json
import re
import shutil
import threading
import time
from collections import Counter
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from types import SimpleNamespace

import huggingface_hub
import pytest
import timm
import transformers
from huggingface_hub import constants, file_download
from huggingface_hub.utils import _http

from engines import Pretrained, UsageError
from engines.models.tokenizer_files import TokenizerFiles
from finetune.modeling.loading import load_config, load_generation_config, load_tokenizer
from finetune.modeling.options import ModelOptions
from finetune.modeling.timm_location import TimmLocation
from tests.support import tiny
from tests.support.adapter_jobs import fine_tune, read_json
from tests.support.ranks import Ranks, on_ranks
from tests.support.reference import assert_same_weights
from tests.support.runs import weights

NAME, COMMIT, TEMPLATE = "someone/tiny", "c" * 40, "{{ messages }}"
TAG, TAGGED_COMMIT = "v1", "d" * 40
SHARD = "model-00002-of-00002.safetensors"
MESSAGES = {
    "gated": f"{NAME} is gated. Ask for access at .* set HF_TOKEN",
    "429": r"limiting this machine's requests \(HTTP 429\)",
    "503": r"the hub failed to serve someone/tiny \(HTTP 503\)",
    "cut_short": f"the download of {NAME} from the hub was interrupted",
    "dropped": "the hub at .* cannot be reached",
}


class Hub(BaseHTTPRequestHandler):
    def do_GET(self):
        name = self.path.rpartition("/")[2]
        is_tagged = not {TAG, TAGGED_COMMIT}.isdisjoint(self.path.partition("?")[0].split("/"))
        self.commit = TAGGED_COMMIT if is_tagged else COMMIT
        path = (self.server.tagged_folder if is_tagged else self.server.folder) / name
        fault = self.server.faults.get(name, self.server.faults.get("*"))
        if "/resolve/" in self.path:
            self.server.requests[self.command, name] += 1
        if fault == "dropped":
            return
        if fault == "gated":
            self.answer(403, {"X-Error-Code": "GatedRepo"})
        elif fault in ("403", "429", "503"):
            self.answer(int(fault), {})
        elif NAME not in self.path:
            self.answer(404, {} if fault == "mirror" else {"X-Error-Code": "RepoNotFound"})
        elif self.path.startswith("/api/"):
            self.answer(
                200, {}, b"[]" if "/tree/" in self.path else json.dumps({"id": NAME, "sha": self.commit}).encode()
            )
        elif not path.is_file():
            self.answer(404, {} if fault == "mirror" else {"X-Error-Code": "EntryNotFound"})
        else:
            content = path.read_bytes()
            self.answer(200, {"ETag": hashlib.sha1(content).hexdigest()}, content, is_sent=fault != "cut_short")

    do_HEAD = do_GET

    def answer(self, status, headers, content=b"", *, is_sent=True):
        self.send_response(status)
        for name, value in {"X-Repo-Commit": self.commit, "Content-Length": len(content), **headers}.items():
            self.send_header(name, value)
        self.end_headers()
        if self.command == "GET" and is_sent:
            self.wfile.write(content)

    def log_message(self, *_):
        pass


def use_stand_in(port, patch):
    """Every request goes to this port, whatever address the libraries have noted, and retries do not wait."""

    def redirect(request):
        request.url = request.url.copy_with(scheme="http", host="127.0.0.1", port=port)

    client_class = type(huggingface_hub.get_session())
    huggingface_hub.set_client_factory(lambda: client_class(event_hooks={"request": [redirect]}, trust_env=False))
    patch.setattr(constants, "HF_HUB_OFFLINE", False)
    patch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
    for module in (_http, file_download):
        patch.setattr(module, "time", SimpleNamespace(**vars(time) | {"sleep": lambda _: None}))


@pytest.fixture(scope="module")
def published(tmp_path_factory):
    folder = tmp_path_factory.mktemp("published")
    tiny.causal_lm().save_pretrained(folder, max_shard_size="80KB")
    tokenizer = tiny.byte_tokenizer()
    tokenizer.chat_template = TEMPLATE
    tokenizer.save_pretrained(folder)
    assert (folder / SHARD).exists()
    return folder


@pytest.fixture
def hub(published, monkeypatch):
    with ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        server.folder, server.faults, server.requests = published, {}, Counter()
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        use_stand_in(server.server_port, monkeypatch)
        yield server
        huggingface_hub.set_client_factory(_http.default_client_factory)
        server.shutdown()


def load(cache, name=NAME):
    """All that a job fetches."""
    options = ModelOptions(model_name_or_path=str(name), cache_dir=str(cache))
    config, tokenizer = load_config(options), load_tokenizer(options)
    stop = load_generation_config(options, config).eos_token_id
    weights = Pretrained(name, config=config, cache_dir=str(cache)).handle(0).reference()
    return tokenizer.chat_template, stop, weights["fingerprint"]


@pytest.mark.parametrize("fault", MESSAGES)
@pytest.mark.parametrize("file", ["config.json", "tokenizer.json", "model.safetensors.index.json", SHARD])
def test_each_failure_has_its_own_message_and_a_second_try_goes_on(file, fault, hub, published, tmp_path):
    hub.faults = {file: fault}
    with pytest.raises(UsageError, match=MESSAGES[fault]):
        load(tmp_path)
    hub.faults = {}
    assert load(tmp_path) == load(tmp_path, published)


@pytest.mark.parametrize("file", ["chat_template.jinja", "generation_config.json"])
def test_a_file_that_a_model_need_not_have_is_not_lost_in_silence(file, hub, tmp_path, caplog):
    hub.faults = {file: "cut_short"}
    with pytest.raises(UsageError, match=MESSAGES["cut_short"]):
        load(tmp_path)
    for fault in ("429", "dropped"):
        hub.faults = {file: fault}
        caplog.clear()
        load(tmp_path)
        assert re.search(f"is what the cache holds, which may not be all of it.*{MESSAGES[fault]}", caplog.text)


def download(hub, cache):
    """As `hf download` leaves a cache: with all the files, and no record of those that the model lacks."""
    for path in hub.folder.iterdir():
        huggingface_hub.hf_hub_download(NAME, path.name, cache_dir=cache)
    assert not list(cache.glob("*/.no_exist"))


@pytest.mark.parametrize("fault", ["403", "429", "503", "gated", "dropped", "offline"])
@pytest.mark.parametrize("tokenizer", ["tokenizer.json", "no vocabulary file"])
def test_a_downloaded_model_needs_no_hub(tokenizer, fault, hub, published, tmp_path, monkeypatch):
    hub.folder = shutil.copytree(published, tmp_path / "model", ignore=shutil.ignore_patterns("generation_config.json"))
    if tokenizer == "no vocabulary file":
        (hub.folder / "tokenizer.json").unlink()
        transformers.ByT5Tokenizer().save_pretrained(hub.folder)
    download(hub, tmp_path / "cache")
    hub.faults = {"*": fault}
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", fault == "offline")
    assert load(tmp_path / "cache") == load(tmp_path / "cache", hub.folder)


def test_a_sentencepiece_model_is_kept_although_transformers_has_no_use_for_it(hub, tmp_path):
    hub.folder = tmp_path / "gemma"
    transformers.GemmaTokenizer(tiny.byte_tokenizer().get_vocab(), []).save_pretrained(hub.folder)
    (hub.folder / "tokenizer.model").write_bytes(b"pieces")
    tokenizer = load_tokenizer(ModelOptions(model_name_or_path=NAME, cache_dir=str(tmp_path / "cache")))
    TokenizerFiles(tokenizer).write(tmp_path / "saved")
    assert (tmp_path / "saved/tokenizer.model").read_bytes() == b"pieces"


def test_a_tokenizer_of_added_tokens_alone_is_not_taken_for_the_models(hub, tmp_path):
    hub.folder = tmp_path / "model"
    hub.folder.mkdir()
    config = {"tokenizer_class": "Qwen2Tokenizer", "added_tokens_decoder": {"9": {"content": "<a>", "special": False}}}
    (hub.folder / "tokenizer_config.json").write_text(json.dumps(config))
    tiny.causal_lm().config.save_pretrained(hub.folder)
    download(hub, tmp_path / "cache")
    hub.faults = {"*": "503"}
    with pytest.raises(UsageError, match=MESSAGES["503"]):
        load_tokenizer(ModelOptions(model_name_or_path=NAME, cache_dir=str(tmp_path / "cache")))


def test_a_downloaded_timm_model_in_the_older_format_needs_no_hub(hub, tmp_path):
    hub.folder, model = tmp_path / "model", timm.create_model("test_resnet")
    timm.models.save_for_hf(model, hub.folder, safe_serialization=False)
    download(hub, tmp_path / "cache")
    hub.faults = {"*": "503"}
    location = TimmLocation.of(NAME, None, str(tmp_path / "cache"))
    assert location.fingerprint() == NAME
    assert location.create(pretrained=True).fc.weight.equal(model.fc.weight)


@pytest.mark.parametrize("fault", ["429", "503", "offline"])
def test_a_model_in_the_cache_needs_no_hub(fault, hub, tmp_path, monkeypatch, caplog):
    expected = load(tmp_path)
    hub.faults = {"*": fault}
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", fault == "offline")
    assert load(tmp_path) == expected
    assert "may not be all of it" not in caplog.text


def test_a_wrong_name_and_a_model_with_no_weights_are_told_apart(hub, published, tmp_path):
    with pytest.raises(UsageError, match="someone/else is neither a folder here nor a model on the hub"):
        load(tmp_path, "someone/else")
    hub.folder = tmp_path
    (tmp_path / "config.json").symlink_to(published / "config.json")
    with pytest.raises(UsageError, match=f"{NAME} has no weights"):
        Pretrained(NAME, cache_dir=str(tmp_path)).handle(0).reference()


def test_a_mirrors_bare_404_means_that_there_is_no_such_file(hub, published, tmp_path):
    hub.faults = {"*": "mirror"}
    assert load(tmp_path) == load(tmp_path, published)
    with pytest.raises(UsageError, match="someone/else is not a folder here, and the hub lacks it"):
        load(tmp_path, "someone/else")


def test_an_adapters_base_is_named_when_it_is_gated(hub, tmp_path):
    (tmp_path / "adapter_config.json").write_text(json.dumps({"base_model_name_or_path": NAME}))
    hub.faults = {"*": "gated"}
    with pytest.raises(UsageError, match=MESSAGES["gated"]):
        load(tmp_path / "cache", tmp_path)


@pytest.mark.parametrize("fault", ["gated", "429", "cut_short"])
def test_timm_models_get_the_same_messages(fault, hub, tmp_path):
    hub.folder, hub.faults = tmp_path / "published", {"model.safetensors": fault, "pytorch_model.bin": fault}
    timm.models.save_for_hf(timm.create_model("test_resnet"), hub.folder, safe_serialization="both")
    location = TimmLocation.of(NAME, None, str(tmp_path / "cache"))
    for fetch in (location.fingerprint, lambda: location.create(pretrained=True)):
        with pytest.raises(UsageError, match=MESSAGES[fault]):
            fetch()


def load_on_a_rank(port, cache):
    use_stand_in(port, pytest.MonkeyPatch())
    return load(cache)


def test_three_ranks_ask_for_no_more_files_than_one(hub, published, tmp_path):
    expected = load(tmp_path / "one")
    alone, hub.requests = hub.requests, Counter()
    assert on_ranks(3, load_on_a_rank, hub.server_port, tmp_path / "three") == [expected] * 3
    assert hub.requests <= alone


def test_all_ranks_get_the_cause(hub, tmp_path):
    hub.faults = {SHARD: "gated"}
    with Ranks(2, load_on_a_rank, hub.server_port, tmp_path) as ranks:
        assert [str(error).partition(".")[0] for error in ranks.outcomes()] == [f"{NAME} is gated"] * 2


def test_model_revision_gives_that_revisions_weights_and_tokenizer(hub, tmp_path):
    hub.tagged_folder = tiny.save_causal_lm(tmp_path / "tagged", seed=1, num_hidden_layers=1)
    flags = ["--model_revision", TAG, "--cache_dir", tmp_path / "cache", "--learning_rate", 0, "--sample_answers", 0]
    run = fine_tune(NAME, tmp_path / "run", *flags)
    assert_same_weights(weights(run), weights(hub.tagged_folder), tolerance=0)
    assert transformers.AutoTokenizer.from_pretrained(run).chat_template != TEMPLATE
    assert read_json(run / "checkpoint-1/checkpoint.json")["base_model"]["revision"] == TAGGED_COMMIT


@pytest.mark.parametrize(
    "others", [(), ("config.json",), ("config.json", "base_model.json", "model.safetensors")], ids=len
)
def test_an_adapter_on_the_hub_is_refused_with_the_way_to_download_it(others, hub, tmp_path):
    hub.folder = tmp_path / "adapter"
    tiny.causal_lm().save_pretrained(hub.folder)
    (hub.folder / "base_model.json").write_text("{}")
    for path in hub.folder.iterdir():
        if path.name not in others:
            path.unlink()
    (hub.folder / "adapter_config.json").write_text("{}")
    source = Pretrained(NAME, auto_class=transformers.AutoModelForSequenceClassification, cache_dir=str(tmp_path))
    with pytest.raises(UsageError, match=f"is an adapter on the hub.*hf download {NAME} --local-dir"):
        source.handle(0).reference()

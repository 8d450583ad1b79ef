"""Real trackers get one curve, whatever happens to the run. W&B runs offline, and MLflow on a local store."""

import json
import logging.handlers
import os
import shutil
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

import engines
from engines.reporting import senders
from engines.reporting.services import TensorBoard
from tests.support.ranks import on_ranks
from tests.support.runs import AUTO, history, train_here

VALIDATION = {"eval_data": [{"input_ids": [1, 2, 3]}]}


class Crash(engines.Callback):
    def on_step(self, record, model):
        if record["step"] == 5:
            raise ZeroDivisionError


def run(folder, *, crashes=False, **settings):
    settings = {"logging_steps": 1, "save_steps": 3, "eval_steps": 2, **AUTO, **settings}
    try:
        train_here(folder, extras=VALIDATION | {"callbacks": [Crash()] * crashes}, **settings)
    except ZeroDivisionError:
        assert crashes


def curve(folder, key="loss"):
    return [(line["step"], pytest.approx(line[key])) for line in history(folder) if key in line]


def in_tensorboard(folder, tag="train/loss"):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    return [(point.step, point.value) for point in EventAccumulator(str(folder / "runs")).Reload().Scalars(tag)]


def test_tensorboard_gets_one_curve_over_a_crash_and_a_step_back(tmp_path):
    run(tmp_path, report_to="tensorboard", crashes=True)
    run(tmp_path, report_to="tensorboard")
    assert in_tensorboard(tmp_path) == curve(tmp_path)
    assert in_tensorboard(tmp_path, "eval/loss") == curve(tmp_path, "eval_loss")
    assert len(in_tensorboard(tmp_path, "train/tokens_per_second")) == 8
    changed = {"resume_from_checkpoint": tmp_path / "checkpoint-3", "resume_with_changes": True, "learning_rate": 0.1}
    run(tmp_path, report_to="tensorboard", **changed)
    assert in_tensorboard(tmp_path) == curve(tmp_path)


def test_nothing_is_sent_unasked_and_a_tracker_that_comes_late_gets_the_history(tmp_path):
    run(tmp_path, crashes=True)
    assert not {"runs", "wandb", "trackers.json"} & {path.name for path in tmp_path.iterdir()}
    run(tmp_path, report_to="tensorboard", logging_steps=3)
    assert in_tensorboard(tmp_path) == [point for point in curve(tmp_path) if point[0] in (3, 6, 8)]


def test_a_tracker_that_fails_stops_only_a_run_that_has_not_begun(tmp_path, monkeypatch, caplog):
    (tmp_path / "runs").touch()
    with pytest.raises(engines.UsageError, match="--report_to tensorboard failed"):
        run(tmp_path, report_to="tensorboard")
    (tmp_path / "runs").unlink()
    with monkeypatch.context() as patch:
        patch.setattr(TensorBoard, "send", lambda *_: 1 / 0)
        run(tmp_path, report_to="tensorboard", crashes=True)
    assert (len(curve(tmp_path)), caplog.text.count("The run continues without it")) == (5, 1)
    run(tmp_path, report_to="tensorboard")
    assert in_tensorboard(tmp_path) == curve(tmp_path)


def with_mlflow(folder):
    from mlflow import MlflowClient

    run(folder / "same", report_to="mlflow", crashes=True)
    shutil.copytree(folder / "same", folder / "changed")
    run(folder / "same", report_to="mlflow")
    run(folder / "changed", report_to="mlflow", resume_with_changes=True, learning_rate=0.1)
    client = MlflowClient()
    return {
        (each.info.run_name, each.info.status, each.data.params["learning_rate"]): sorted(
            (point.step, point.value) for point in client.get_metric_history(each.info.run_id, "train/loss")
        )
        for each in client.search_runs([client.get_experiment_by_name("ds-finetune").experiment_id])
    }


def test_mlflow_continues_a_run_and_starts_another_for_a_changed_one(tmp_path):
    local = {"MLFLOW_TRACKING_URI": (tmp_path / "store").as_uri(), "MLFLOW_ALLOW_FILE_STORE": "true"}
    (runs,) = on_ranks(1, with_mlflow, tmp_path, env=local | {"MLFLOW_DISABLE_TELEMETRY": "true"})
    assert runs == {
        ("same", "FINISHED", "0.01"): curve(tmp_path / "same"),
        ("changed", "FINISHED", "0.1"): curve(tmp_path / "changed"),
    }


class MLflowServer(BaseHTTPRequestHandler):
    """Enough of MLflow's API for one run. From the step `hangs_from` on, it takes requests and does not answer them."""

    def do_GET(self):
        self.answer({"experiment": {"experiment_id": "1"}})

    def do_POST(self):
        metrics = json.loads(self.rfile.read(int(self.headers["Content-Length"]))).get("metrics", [])
        losses = [(int(point["step"]), point["value"]) for point in metrics if point["key"] == "train/loss"]
        if max((step for step, _ in losses), default=0) >= self.server.hangs_from:
            threading.Event().wait()
        self.server.losses += losses
        self.answer({"run": {"info": {"run_id": "a" * 32}}, "run_info": {"run_id": "a" * 32}})

    def answer(self, content):
        self.send_response(200)
        self.end_headers()
        self.wfile.write(json.dumps(content).encode())


def with_a_server_that_hangs(folder):
    server = ThreadingHTTPServer(("127.0.0.1", 0), MLflowServer)
    threading.Thread(target=server.serve_forever, daemon=True).start()
    os.environ["MLFLOW_TRACKING_URI"] = f"http://127.0.0.1:{server.server_port}"
    logging.getLogger("engines").addHandler(log := logging.handlers.BufferingHandler(1000))
    patient = senders._CLOSE_TIMEOUTS

    server.losses, server.hangs_from, senders._CLOSE_TIMEOUTS = [], 3, dict.fromkeys(patient, 0.2)
    run(folder / "resumed", report_to="mlflow", crashes=True)
    server.hangs_from, senders._CLOSE_TIMEOUTS = 9, patient
    run(folder / "resumed", report_to="mlflow")

    server.hangs_from, senders._CLOSE_TIMEOUTS = 1, dict.fromkeys(patient, 0.2)
    run(folder / "finished", report_to="mlflow")
    server.hangs_from, senders._OPEN_TIMEOUT = 0, 0.2
    with pytest.raises(engines.UsageError, match=r"its server did not answer within 0\.2 s"):
        run(folder / "refused", report_to="mlflow")
    return server.losses, [record.getMessage() for record in log.buffer if record.levelname == "WARNING"]


def test_an_mlflow_server_that_hangs_holds_up_no_step_and_loses_nothing_unsaid(tmp_path):
    variables = {"MLFLOW_DISABLE_TELEMETRY": "true", "no_proxy": "127.0.0.1"}
    ((losses, warnings),) = on_ranks(1, with_a_server_that_hangs, tmp_path, env=variables)
    assert losses == curve(tmp_path / "resumed") == curve(tmp_path / "finished")
    crashed, finished = [warning for warning in warnings if "its server did not answer" in warning]
    assert "a resume sends what it misses" in crashed
    assert "It has the run up to step 0" in finished


def with_wandb(folder):
    import wandb

    run(folder, report_to="wandb", crashes=True)
    run(folder, report_to="wandb")
    wandb.teardown()


def logged_by_wandb(path):
    """Its log is in LevelDB's format: blocks of 32 KiB, holding records or their parts, each with a 7-byte header."""
    from wandb.proto.wandb_internal_pb2 import Record

    content, place, parts = path.read_bytes(), 7, b""
    while place < len(content):
        size, kind = int.from_bytes(content[place + 4 : place + 6], "little"), content[place + 6]
        parts, place = parts + content[place + 7 : place + 7 + size], place + 7 + size
        place += (left := -place % 32768) * (left < 7)
        if kind in (1, 4):
            items, parts = Record.FromString(parts).history.item, b""
            yield {item.key or "/".join(item.nested_key): json.loads(item.value_json) for item in items}


def test_wandb_gets_each_step_once_under_one_id(tmp_path):
    offline = {"WANDB_MODE": "offline", "WANDB_ERROR_REPORTING": "false"}
    offline |= {f"WANDB_{kind}_DIR": tmp_path / kind for kind in ("CACHE", "CONFIG", "DATA")}
    on_ranks(1, with_wandb, tmp_path / "run", env=offline)
    logs = sorted(tmp_path.glob("run/wandb/offline-run-*/*.wandb"))
    assert len({path.name for path in logs}) == 1
    rows = [row for path in logs for row in logged_by_wandb(path) if "train/loss" in row]
    assert [(row["train/global_step"], row["train/loss"]) for row in rows] == curve(tmp_path / "run")

"""What crosses between the edge and the cloud, and who is let in."""

import functools
import json
import re
import socket
import threading
import time
from contextlib import suppress

import numpy as np
import psutil
import pytest

from finetune import cli
from tests.support import classifiers, tiny
from tests.support.hosts import free_port
from tests.support.ranks import Ranks, run_command
from tests.support.runs import history
from tests.support.sides import Setup, ended
from tests.support.tickets import TEAMS


class Tunnel:
    """Forwards one loopback port to another, as `ssh -L` would, and keeps all the bytes that pass."""

    def __init__(self, target):
        self.target, self.listener, self.streams = target, socket.create_server(("127.0.0.1", 0)), []
        self.address = f"127.0.0.1:{self.listener.getsockname()[1]}"
        threading.Thread(target=self.accept, daemon=True).start()

    def accept(self):
        while True:
            try:
                near, _ = self.listener.accept()
            except OSError:
                return
            try:
                far = socket.create_connection(("127.0.0.1", self.target))
            except OSError:
                near.close()
                continue
            for pair in ((near, far), (far, near)):
                pair[0].setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                threading.Thread(target=self.forward, args=pair, daemon=True).start()

    def forward(self, source, sink):
        self.streams.append(passed := bytearray())
        with suppress(OSError):
            while data := source.recv(65536):
                passed += data
                sink.sendall(data)
        with suppress(OSError):
            sink.shutdown(socket.SHUT_WR)


def spellings(numbers):
    yield from (np.array(numbers, dtype).tobytes() for dtype in ("u1", "<i2", "<i4", "<i8", "<f2", "<f4", "<f8"))
    yield from (json.dumps(numbers, separators=(comma, ":"))[1:-1].encode() for comma in (",", ", "))


def test_all_that_is_sent_goes_through_one_port_and_holds_no_text_ids_or_labels(tmp_path):
    setup, port = Setup.of(tmp_path), free_port()
    tunnel = Tunnel(port)
    with tunnel.listener:
        flags = ["--shuffle", "false", "--num_train_epochs", 2, "--activation_compression", "delta", "--save_steps", 2]
        setup.run("run", *flags, address=tunnel.address, cloud=["--cloud_address", f"127.0.0.1:{port}"])
    sent = b"".join(tunnel.streams)
    assert len(sent) > sum(line.get("link_bytes", 0) for line in history(tmp_path / "run"))
    rows = setup.rows()
    # The search does find what is sent: each example's length.
    assert any(each in sent for each in spellings([len(row["input_ids"]) for row in rows]))
    secrets = [word.encode() for pair in TEAMS.items() for word in pair] + [b"Customer", b"Team", bytes(tmp_path)]
    secrets += [each for row in rows + setup.rows(7, 100) for each in spellings(row["input_ids"][1:7])]
    assert [secret for secret in secrets if secret in sent] == []


def recording_messages(path):
    from engines.split.connection import Connection

    send = Connection.send

    def recorded(self, lane, payload):
        with path.open("a") as file:
            print(json.dumps([lane, payload.tolist()]), file=file)
        send(self, lane, payload)

    Connection.send = recorded


def test_only_the_logits_gradient_depends_on_the_labels(tmp_path):
    """Labels are too short to search for. So the first step is run twice, with other labels, and compared."""
    sent = []
    for name in ("first", "second"):
        setup, record = Setup.of(tmp_path), tmp_path / f"{name}.jsonl"
        if name == "second":
            text = (tmp_path / "train.csv").read_text()
            (tmp_path / "train.csv").write_text(
                text.replace("bug", "@").replace("billing", "bug").replace("@", "billing")
            )
        flags = ["--max_steps", 1, "--learning_rate", 0, "--save_steps", 0]
        setup.run(name, *flags, before=(functools.partial(recording_messages, record), None))
        sent.append([json.loads(line) for line in record.read_text().splitlines()])
    # The name that pairs the two sides' folders is drawn at random.
    sent = [[(lane, re.sub(rb'"run":"\w+"', b"", bytes(payload))) for lane, payload in run] for run in sent]
    differing = [(lane, first) for (lane, first), (_, second) in zip(*sent, strict=True) if first != second]
    assert [json.loads(payload)["do"] for lane, payload in differing if lane != 2] == ["update"]
    gradients = [np.frombuffer(payload, "<f4") for lane, payload in differing if lane == 2]
    assert gradients
    assert all(len(row) == 3 and abs(row.sum()) < 1e-6 and (row % 1).all() for row in gradients)


def test_the_quantiser_stacks_on_the_bottleneck_and_one_trace_has_both_sides(tmp_path):
    setup = Setup.of(tmp_path)
    bits = ["--activation_compression", "direct", "--forward_bits", 8, "--backward_bits", 8]
    output, _ = setup.run("run", *bits, "--max_steps", 2, "--profile")
    first = history(tmp_path / "run")[0]
    assert first["link_bytes"] == 2 * (first["tokens"] * 8 + 4 * 2 * 8) + 2 * 4 * 3 * 4
    events = json.loads((tmp_path / "run/trace.json").read_text())["traceEvents"]
    assert [event["args"]["name"] for event in events if event["name"] == "process_name"] == ["edge", "cloud"]
    start = {(event["pid"], event["name"]): event["ts"] for event in events if event["ph"] == "X"}
    assert (1, "backward 3") in start
    # The edge goes on to other micro-batches while the first is away.
    assert start[0, "forward 0"] < start[0, "forward 2"] < start[0, "backward 0"]
    assert "Where the time went" in output


@pytest.mark.parametrize("late", [0, 1], ids=["edge", "cloud"])
def test_either_side_may_start_first_and_the_cloud_listens_on_loopback_alone(late, tmp_path):
    before = [functools.partial(time.sleep, 2) if side == late else None for side in range(2)]
    with Setup.of(tmp_path).started("run", "--max_steps", 1, before=before) as sides:
        cloud, hosts = psutil.Process(sides[1].processes[0].pid), set()
        with suppress(psutil.Error):
            while not hosts:
                hosts = {each.laddr.ip for each in cloud.net_connections() if each.status == "LISTEN"}
                time.sleep(0.01)
        ended(sides, (0, 0))
    assert hosts == {"127.0.0.1"}


def as_another_release():
    from engines.split import protocol

    protocol.PROTOCOL += 1


@pytest.mark.parametrize(
    ("other", "message"),
    [
        ({"initializer_range": 0.2}, "they differ in the base model's weights"),
        ({"num_hidden_layers": 2}, "num_hidden_layers, 3 on the edge and 2 on the cloud"),
        (None, "(protocol 2) and the cloud ds-finetune"),
    ],
    ids=["weights", "size", "release"],
)
def test_another_model_or_release_is_refused_on_both_sides(other, message, tmp_path):
    setup, keywords = Setup.of(tmp_path), {"before": (None, as_another_release)}
    if other is not None:
        model = classifiers.classifier(**{"num_hidden_layers": 3} | other)
        model.bert.embeddings.word_embeddings.weight.data += 1
        model.save_pretrained(tmp_path / "other")
        keywords = {"cloud": ["--model_name_or_path", tmp_path / "other"]}
    for output in setup.run("run", statuses=(2, 2), **keywords):
        assert message in output
    assert not list(tmp_path.glob("run*"))


def test_what_cannot_be_split_is_refused_before_the_cloud_is_waited_for(tmp_path):
    job = ["split", "--role", "edge", *Setup.of(tmp_path).job, "--output_dir", tmp_path / "run", "--ddp_timeout", 1]
    refused = {
        "Use 1 to 2": ["--split_layer", 3],
        "Use 32 at most": ["--split_rank", 33],
        "of the types bert, roberta": ["--model_name_or_path", tiny.save_causal_lm(tmp_path / "llama")],
        "nothing for ZeRO": ["--deepspeed", "zero2"],
        "--save_in_background is set": ["--save_in_background"],
        "HOST or HOST:PORT": ["--cloud_address", "127.0.0.1:port"],
    }
    for message, flags in refused.items():
        statuses, output = run_command(1, *job, "--cloud_address", f"127.0.0.1:{free_port()}", *flags)
        assert statuses == [2]
        assert message in output


def test_with_no_role_both_sides_run_here(tmp_path):
    setup = Setup.of(tmp_path)
    assert run_command(1, "split", *setup.job, "--output_dir", tmp_path / "here")[0] == [0]
    setup.run("apart")
    assert history(tmp_path / "here") == history(tmp_path / "apart")
    assert json.loads((tmp_path / "here/cloud/run.json").read_text())["status"] == "finished"


def with_its_cloud_killed(argv, metrics):
    def kill():
        while not metrics.exists():
            time.sleep(0.05)
        for child in psutil.Process().children():
            if "--role=cloud" in child.cmdline():
                child.kill()

    threading.Thread(target=kill, daemon=True).start()
    return cli.main(argv)


def test_with_no_role_a_cloud_that_is_killed_is_reported_with_its_output(tmp_path):
    argv = list(map(str, ["split", *Setup.of(tmp_path).job, "--max_steps", 10_000, "--output_dir", tmp_path / "run"]))
    with Ranks(1, with_its_cloud_killed, argv, tmp_path / "run/metrics.jsonl") as running:
        assert running.outcomes() == [1]
        output = running.output(0)
    assert "The cloud's process was ended by signal 9" in output
    assert "The edge has connected" in output

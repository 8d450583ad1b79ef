"""The connection between two programs, on loopback."""

import socket
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch.distributed import TCPStore

from engines import TrainingFailed, UsageError
from engines.split.address import Address
from engines.split.connection import Connection, PeerClosed, Timeouts
from tests.support.hosts import free_port

TIMEOUTS = Timeouts(silence=30, waiting=60)


def test_messages_of_any_size_arrive_whole_in_their_lanes_and_before_the_close():
    address = Address("127.0.0.1", free_port())
    with ThreadPoolExecutor() as pool:
        listening = pool.submit(Connection.listen, address, TIMEOUTS)
        edge, cloud = Connection.connect(address, TIMEOUTS), listening.result()
    with pytest.raises(TrainingFailed, match="no cloud that is free"):
        Connection.connect(address, Timeouts(silence=30, waiting=0))
    with pytest.raises(UsageError, match="Address already in use"):
        Connection.listen(address, TIMEOUTS)
    # The store itself takes no more than 8 MiB at a time.
    payloads = [torch.randint(256, (size,), dtype=torch.uint8) for size in (12_000_001, 0, 4_000_000, 1)]
    for number, payload in enumerate(payloads):
        cloud.send(number % 2, payload)
    cloud.close({"message": "the disk is full."})
    for number in (1, 3, 0, 2):
        assert torch.equal(edge.receive(number % 2), payloads[number])
    with pytest.raises(PeerClosed, match="on the cloud: the disk is full"):
        edge.receive(0)
    edge.close({})


def test_another_jobs_store_at_the_address_is_not_taken_for_a_cloud():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        address = Address(*listener.getsockname())
        store = TCPStore(*address, is_master=True, wait_for_workers=False, master_listen_fd=listener.detach())
    with pytest.raises(TrainingFailed, match="no cloud that is free"):
        Connection.connect(address, Timeouts(silence=30, waiting=0))
    assert store.num_keys() == 0


@pytest.mark.parametrize(
    ("text", "expected"),
    [("cloud", ("cloud", 29600)), ("cloud:5", ("cloud", 5)), ("[::1]", ("::1", 29600)), ("[::1]:5", ("::1", 5))],
)
def test_an_address_may_leave_out_its_port(text, expected):
    assert Address.parse(text) == expected


@pytest.mark.parametrize("text", ["", ":5", "::1", "cloud:0", "cloud:65536", "tcp://cloud:5"])
def test_an_address_of_another_form_is_refused(text):
    with pytest.raises(UsageError, match="HOST or HOST:PORT"):
        Address.parse(text)

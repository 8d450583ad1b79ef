"""Two hosts on one machine: network namespaces, joined by a link whose rate can be limited. It needs root."""

import ctypes
import os
import secrets
import shutil
import socket
import subprocess
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path

# An address block that is set aside for tests of networks. The two hosts can reach nothing but each other.
ADDRESSES = ("198.18.0.1", "198.18.0.2")
DEVICE = "wire"


def free_port() -> int:
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


@dataclass(frozen=True)
class Hosts:
    names: tuple[str, str]

    def prefix(self, host: int) -> list[str]:
        """Words that make a command run on a host."""
        return [shutil.which("ip") or "ip", "netns", "exec", self.names[host]]

    def enter(self, host: int) -> None:
        """Move this thread, and those that it starts, to a host."""
        with Path("/run/netns", self.names[host]).open() as namespace:
            if ctypes.CDLL(None, use_errno=True).setns(namespace.fileno(), 0):
                raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))

    def limit(self, megabits: float) -> None:
        """Each way. The bucket holds two packets, or a millisecond's worth, so an idle link saves up nothing."""
        bucket = max(3200, round(megabits * 125))
        for name in self.names:
            _run(f"tc -n {name} qdisc replace dev {DEVICE} root tbf rate {megabits}mbit burst {bucket} limit 20000000")

    def unplug(self) -> None:
        _run(f"ip -n {self.names[0]} link set {DEVICE} down")


@contextmanager
def two_hosts() -> Iterator[Hosts]:
    token = secrets.token_hex(4)
    names = f"finetune-{token}-0", f"finetune-{token}-1"
    with ExitStack() as made:
        for name in names:
            _run(f"ip netns add {name}")
            made.callback(_run, f"ip netns delete {name}")
        _run(f"ip link add {DEVICE} netns {names[0]} type veth peer name {DEVICE} netns {names[1]}")
        for name, address in zip(names, ADDRESSES, strict=True):
            _run(f"ip -n {name} address add {address}/24 dev {DEVICE}")
            for device in (DEVICE, "lo"):
                _run(f"ip -n {name} link set {device} up")
        yield Hosts(names)


def _run(command: str) -> None:
    subprocess.run(command.split(), check=True, capture_output=True)

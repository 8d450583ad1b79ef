"""Where one side of a split run listens."""

import socket
from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

from engines.errors import UsageError

DEFAULT_PORT = 29600


class Address(NamedTuple):
    host: str
    port: int

    @classmethod
    def parse(cls, text: str) -> "Address":
        """HOST or HOST:PORT, with an IPv6 host in brackets."""
        host, colon, port = text.rpartition(":")
        if not colon or text.endswith("]"):
            host, port = text, str(DEFAULT_PORT)
        is_bracketed = host.startswith("[") and host.endswith("]")
        if not host or (":" in host and not is_bracketed) or not port.isdecimal() or not 0 < int(port) < 2**16:
            raise UsageError(
                f"--cloud_address must be HOST or HOST:PORT, such as 127.0.0.1:{DEFAULT_PORT}, not {text!r}."
            )
        return cls(host.strip("[]"), int(port))

    def resolved(self) -> "Address":
        """With the host as a number; IPv4 if it has both kinds, so that both sides take `localhost` for the same."""
        try:
            found = socket.getaddrinfo(self.host, self.port, type=socket.SOCK_STREAM)
        except socket.gaierror as error:
            raise UsageError(f"--cloud_address {self}: {error.strerror}.") from error
        return Address(str(min(found, key=lambda entry: entry[0] != socket.AF_INET)[4][0]), self.port)

    def __str__(self) -> str:
        return f"[{self.host}]:{self.port}" if ":" in self.host else f"{self.host}:{self.port}"


@contextmanager
def reserved_on_loopback() -> Iterator[Address]:
    """A free port for a process that is yet to start. Linux gives it to no one else, but lets a server ask for it."""
    with socket.socket() as holder:
        holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        holder.bind(("127.0.0.1", 0))
        yield Address(*holder.getsockname())

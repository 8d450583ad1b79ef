"""The address on which the cloud side of a split run listens."""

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
        """Parse HOST or HOST:PORT, with an IPv6 host in brackets."""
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
        """Resolve the host to an IP address. IPv4 is preferred, so that both sides resolve `localhost` alike."""
        try:
            found = socket.getaddrinfo(self.host, self.port, type=socket.SOCK_STREAM)
        except socket.gaierror as error:
            raise UsageError(f"--cloud_address {self}: {error.strerror}.") from error
        return Address(str(min(found, key=lambda entry: entry[0] != socket.AF_INET)[4][0]), self.port)

    def __str__(self) -> str:
        return f"[{self.host}]:{self.port}" if ":" in self.host else f"{self.host}:{self.port}"


@contextmanager
def reserved_on_loopback() -> Iterator[Address]:
    """Reserve a free port for a process that has yet to start.

    Linux does not assign the port to anyone else, but lets a server bind to it explicitly.
    """
    with socket.socket() as holder:
        holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        holder.bind(("127.0.0.1", 0))
        yield Address(*holder.getsockname())

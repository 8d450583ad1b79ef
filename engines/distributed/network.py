"""Chooses the network interface on which gloo listens.

By default, gloo listens where the machine's own name resolves. That is often 127.0.1.1, which no other machine reaches.
"""

import ipaddress
import os
import socket

import psutil
import torch.distributed as dist

_VARIABLE = "GLOO_SOCKET_IFNAME"
_LOOPBACK = "127.0.0.1"
_ANY_PORT = 9


def choose_gloo_interface(store: dist.Store, rank: int, size: int) -> None:
    """Collective. Set GLOO_SOCKET_IFNAME, unless the user has, for all the gloo groups that this process makes."""
    master = os.environ.get("MASTER_ADDR")
    address = _own_address_towards(master) if master else None
    is_local = address is not None and _is_loopback(address)
    store.set(f"finetune/address/{rank}", "" if address is None or is_local else address)
    if os.environ.get(_VARIABLE):
        return
    if is_local:
        # Rank 0's host name may resolve to loopback on its own machine. Use its route to another machine, if any.
        addresses = (store.get(f"finetune/address/{peer}").decode() for peer in range(size))
        address = _own_address_towards(next(filter(None, addresses), _LOOPBACK))
    if interface := _interface_for(address):
        os.environ[_VARIABLE] = interface


def connection_advice() -> str:
    interface = os.environ.get(_VARIABLE)
    place = f"the interface {interface}" if interface else "the address that its name resolves to"
    return (
        f"The ranks talk over gloo, on GPUs too, and {socket.gethostname()} uses {place}. On each machine, set "
        f"{_VARIABLE} to an interface that the others reach (it has {', '.join(_interfaces())}), and allow TCP between "
        "them on all ports."
    )


def _interface_for(address: str | None) -> str | None:
    """Return the interface with this address, unless NCCL_SOCKET_IFNAME excludes it. None lets gloo choose."""
    interfaces = _interfaces()
    routed = next((name for name, addresses in interfaces.items() if address in addresses), None)
    if address is not None and _is_loopback(address):
        return routed
    # gloo takes an interface's first address, even if a later one is the machine's address on the network.
    usable = [name for name, addresses in interfaces.items() if not _is_loopback(addresses[0])]
    allowed = _allowed_by_nccl(usable)
    if allowed and routed not in allowed:
        return allowed[0]
    return routed if routed in usable else None


def _allowed_by_nccl(names: list[str]) -> list[str]:
    """Filter by NCCL_SOCKET_IFNAME, a list of prefixes. A leading ^ excludes them; a leading = means exact names."""
    setting = os.environ.get("NCCL_SOCKET_IFNAME", "")
    is_exact = setting.removeprefix("^").startswith("=")
    patterns = [pattern for pattern in setting.lstrip("^=").split(",") if pattern]
    listed = [
        name for pattern in patterns for name in names if name == pattern or (not is_exact and name.startswith(pattern))
    ]
    if setting.startswith("^"):
        return [name for name in names if name not in listed]
    return listed


def _interfaces() -> dict[str, list[str]]:
    """Return the IP addresses of each interface that is up, IPv4 first. Interfaces with no carrier yet come last."""
    states, entries = psutil.net_if_stats(), psutil.net_if_addrs()
    interfaces = {}
    for name in sorted(states, key=lambda name: not states[name].isup):
        addresses = [each.address for each in entries.get(name, ()) if each.family in (socket.AF_INET, socket.AF_INET6)]
        if addresses and "up" in states[name].flags.split(","):
            interfaces[name] = addresses
    return interfaces


def _own_address_towards(host: str) -> str | None:
    """Return the local address that routes to `host`, or None if there is no route.

    Connecting a UDP socket sends nothing, but makes the kernel choose the route.
    """
    try:
        targets = socket.getaddrinfo(host, _ANY_PORT, type=socket.SOCK_DGRAM)
        family, kind, _, _, target = min(targets, key=lambda entry: entry[0] != socket.AF_INET)
        with socket.socket(family, kind) as probe:
            probe.connect(target)
            return str(probe.getsockname()[0])
    except OSError:
        return None


def _is_loopback(address: str) -> bool:
    return ipaddress.ip_address(address).is_loopback

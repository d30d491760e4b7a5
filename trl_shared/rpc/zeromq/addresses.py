"""Addresses as users write them."""

import contextlib
import fcntl
import re
import socket
from typing import Any, NamedTuple

LOOPBACK = "127.0.0.1"
WILDCARDS = "0.0.0.0", "::"

_FORM = re.compile(r"(?:tcp://)?(?:(?:\[([0-9a-fA-F:.]+)\]|([\w.-]{0,253}|\*)):)?([0-9]{1,5})")
_SIOCGIFADDR = 0x8915


class Address(NamedTuple):
    host: str
    port: int

    def __str__(self) -> str:
        return f"[{self.host}]:{self.port}" if ":" in self.host else f"{self.host}:{self.port}"


def parse(address: Any) -> Address:
    advice = 'write "host:port", "[IPv6 address]:port", or just a port for loopback'
    if isinstance(address, bool) or not (isinstance(address, str) or hasattr(address, "__index__")):
        raise TypeError(f"an address cannot be a {type(address).__name__}; {advice}")
    found = _FORM.fullmatch(str(address))
    if not found or int(found[3]) > 65535:
        raise ValueError(f"{str(address)[:300]!r} is no address; {advice}")
    host = found[1] or found[2] or LOOPBACK
    return Address(WILDCARDS[0] if host == "*" else host, int(found[3]))


def ways_to(address: Address) -> list[Address]:
    """What another machine may try, to reach a server that listens there."""
    if address.host not in WILDCARDS:
        return [address]
    hosts = []
    with socket.socket(type=socket.SOCK_DGRAM) as probe:
        for _, name in socket.if_nameindex():
            with contextlib.suppress(OSError):  # it has no IPv4 address
                request = fcntl.ioctl(probe, _SIOCGIFADDR, name.encode().ljust(40, b"\0"))
                hosts.append(socket.inet_ntoa(request[20:24]))
    outer = [host for host in hosts if host != LOOPBACK]
    return [Address(host, address.port) for host in outer or [LOOPBACK]]

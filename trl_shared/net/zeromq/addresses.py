"""Addresses as users write them, and those that this machine has."""

import contextlib
import errno
import fcntl
import ipaddress
import re
import socket
from pathlib import Path
from typing import Any, NamedTuple

WILDCARDS = "0.0.0.0", "::"

_FORM = re.compile(
    r"(?:tcp://)?(?:(?:\[([0-9a-fA-F:.]+(?:%[\w.-]+)?)\]|([\w.-]{0,253}|\*)):)?([0-9]{1,5})"
)
_SIOCGIFADDR = 0x8915


class Address(NamedTuple):
    host: str  # a link-local one ends with "%interface"
    port: int

    @classmethod
    def of(cls, socket_address: Any) -> "Address":
        host, port = socket.getnameinfo(
            socket_address, socket.NI_NUMERICHOST | socket.NI_NUMERICSERV
        )
        return cls(host, int(port))

    def __str__(self) -> str:
        return f"[{self.host}]:{self.port}" if ":" in self.host else f"{self.host}:{self.port}"


def parse(address: Any) -> Address:
    advice = 'write "host:port", "[IPv6 address]:port", or just a port for loopback'
    if isinstance(address, bool) or not (isinstance(address, str) or hasattr(address, "__index__")):
        raise TypeError(f"an address cannot be a {type(address).__name__}; {advice}")
    found = _FORM.fullmatch(str(address))
    if not found or int(found[3]) > 65535:
        raise ValueError(f"{str(address)[:300]!r} is no address; {advice}")
    host = found[1] or found[2] or _loopback()
    if host == "*":
        has_ipv4 = any(not ip.is_loopback for ip in _ipv4_addresses())
        host = "::" if not has_ipv4 and socket.has_dualstack_ipv6() else "0.0.0.0"
    return Address(host, int(found[3]))


def resolve(address: Address) -> tuple[int, Any]:
    """The family and socket address to listen on: of a name's, the first that this machine has."""
    try:
        found = socket.getaddrinfo(*address, type=socket.SOCK_STREAM)
    except socket.gaierror as error:
        raise OSError(f"cannot listen on {address}: {error.strerror}; check the host") from None
    places = [(family, place) for family, *_, place in found]
    return next((each for each in places if _is_own(*each)), places[0])


def ways_to(address: Address) -> list[Address]:
    """What another machine may try, to reach a server that listens there."""
    if address.host not in WILDCARDS:
        return [address]
    own = _ipv4_addresses() + (_ipv6_addresses() if address.host == "::" else [])
    # A link-local IPv6 address is useless without the name of the client's own interface.
    outer = [
        str(ip) for ip in own if not (ip.is_loopback or (ip.version == 6 and ip.is_link_local))
    ]
    return [Address(host, address.port) for host in outer or [_loopback()]]


def _loopback() -> str:
    has_ipv4 = _is_own(socket.AF_INET, ("127.0.0.1", 0))
    return "::1" if not has_ipv4 and _is_own(socket.AF_INET6, ("::1", 0)) else "127.0.0.1"


def _is_own(family: int, place: Any) -> bool:
    try:
        with socket.socket(family) as probe:
            probe.bind((place[0], 0, *place[2:]))
    except OSError as error:
        return error.errno not in (errno.EADDRNOTAVAIL, errno.EAFNOSUPPORT)
    return True


def _ipv4_addresses() -> list[ipaddress.IPv4Address]:
    found = []
    with contextlib.suppress(OSError), socket.socket(type=socket.SOCK_DGRAM) as probe:
        for _, name in socket.if_nameindex():
            with contextlib.suppress(OSError):  # it has no IPv4 address
                request = fcntl.ioctl(probe, _SIOCGIFADDR, name.encode().ljust(40, b"\0"))
                found.append(ipaddress.IPv4Address(request[20:24]))
    return found


def _ipv6_addresses() -> list[ipaddress.IPv6Address]:
    lines = Path("/proc/thread-self/net/if_inet6").read_text().splitlines()
    return [ipaddress.IPv6Address(int(line.split()[0], 16)) for line in lines]

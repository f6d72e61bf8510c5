"""This host's name, addresses and interfaces."""

from __future__ import annotations

import contextlib
import ipaddress
import socket
import struct
import sys

from mlenv.parsers import is_loopback

_SIOCGIFADDR = 0x8915


def machine_id() -> str:
    """Tell apart machines that share a host name, as cloned images do."""
    try:
        with open("/proc/sys/kernel/random/boot_id") as file:
            return file.read().strip()
    except OSError:
        return ""


def hostname_is_reachable() -> bool:
    """Tell whether the address that gloo would take from this host's name serves other hosts."""
    with contextlib.suppress(OSError, UnicodeError):
        found = socket.getaddrinfo(socket.gethostname(), 0, type=socket.SOCK_STREAM)
        for family, _, _, _, address in found:
            with contextlib.suppress(OSError), socket.socket(family) as probe:
                probe.bind(address)  # gloo takes the first that it can bind
                return not is_loopback(str(address[0]))
    return False


def interface_towards(peer: str, own_address: str) -> str | None:
    """Return the interface that reaches the master or, on the master's own host, `peer`."""
    try:
        if is_loopback(own_address):
            family = socket.AF_INET6 if ipaddress.ip_address(peer).version == 6 else socket.AF_INET
            with socket.socket(family, socket.SOCK_DGRAM) as probe:
                probe.connect((peer, 9))  # only looks up the route: nothing is sent
                own_address = probe.getsockname()[0]
        return _interfaces().get(ipaddress.ip_address(own_address).packed)
    except (OSError, ValueError):
        return None


def _interfaces() -> dict[bytes, str]:
    """Return interface names by packed address."""
    if sys.platform != "linux":
        return {}
    import fcntl

    names = {}
    with socket.socket(socket.AF_INET, socket.SOCK_DGRAM) as probe:
        for _, name in socket.if_nameindex():
            with contextlib.suppress(OSError):  # it has no IPv4 address
                reply = fcntl.ioctl(probe, _SIOCGIFADDR, struct.pack("40s", name.encode()))
                names[reply[20:24]] = name
    with contextlib.suppress(OSError), open("/proc/net/if_inet6") as file:
        names |= {bytes.fromhex(line.split()[0]): line.split()[-1] for line in file}
    return names

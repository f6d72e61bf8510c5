"""This host's side of the network: its interfaces, free ports, and the limit on connections."""

from __future__ import annotations

import contextlib
import ipaddress
import os
import socket
import struct
import sys

from mlenv.core.fields import is_loopback
from mlenv.core.process import read_proc
from mlenv.core.values import Environment, without_other_keys
from mlenv.errors import ConfigError

GLOO, NCCL = "GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME"
TIME_TO_TRY_HOST = 4.0  # enough for TCP to repeat a lost request twice
_SIOCGIFADDR = 0x8915


def named_for_gloo() -> list[str]:
    text = os.environ.get(GLOO, "")
    return text.removesuffix(",").split(",") if len(text) > 1 else []  # as torch reads it


def check_named(*, gloo: bool, nccl: bool, exports: Environment) -> None:
    """Refuse a named interface that this host lacks, for which torch's error misleads."""
    prefixes = os.environ.get(NCCL, "") if nccl else ""
    if sys.platform == "win32" or not (prefixes or (gloo and named_for_gloo())):
        return
    present = sorted(set(_by_address().values()) or {name for _, name in socket.if_nameindex()})
    if gloo and any(name.partition(":")[0] not in present for name in named_for_gloo()):
        variable, fix = GLOO, "Give exact names: gloo has none of NCCL's ^, = and prefixes"
    elif prefixes and not prefixes.startswith("^") and not _matches_nccl(prefixes, present):
        variable, fix = NCCL, "Name one of them"
    else:
        return
    text = os.environ[variable]
    shown = text[0] + without_other_keys(text[1:])  # NCCL's may begin with =
    raise ConfigError(
        f"{variable}={shown} (from {exports.source(variable) or 'the environment'}) "
        f"names an interface that {socket.gethostname()} lacks, or that has no address. It has "
        f"{', '.join(present)}. {fix}, or unset the variable.",
        check="interface",
    )


def _matches_nccl(prefixes: str, present: list[str]) -> bool:
    words = tuple(word.partition(":")[0] for word in prefixes.removeprefix("=").split(","))
    return any(name in words if prefixes[0] == "=" else name.startswith(words) for name in present)


class InterfaceTrial:
    """Finds out whether hosts reach each other at the addresses where their gloo would listen.

    On stock Debian a host's name points at loopback, and elsewhere it may be on a second network.
    """

    def __init__(self, *, uses_gloo: bool = True, masters_port: int = 0) -> None:
        self._may_choose = uses_gloo and not named_for_gloo()
        self._listener = _listen_as_gloo_would(masters_port) if self._may_choose else None
        self.place: tuple[str, int] = (
            self._listener.getsockname()[:2] if self._listener else ("", 0)
        )

    def close(self) -> None:
        if self._listener:
            self._listener.close()

    def interface(self, address: str, peer: str, *, has_failed: bool) -> str | None:
        """Return the one with `address`, or else that towards `peer`, if gloo needs to be told."""
        if not (self._may_choose and peer and (has_failed or not self._listener)):
            return None
        return _with_address(address) if address and not is_loopback(address) else _towards(peer)


def is_cut_off(address: str, port: int, seconds: float) -> bool:
    """Try another host's `InterfaceTrial`, if it has an address."""
    if connection := connect(address, port, seconds):
        connection.close()
    return bool(address) and connection is None


def listen(host: str, port: int) -> socket.socket:
    """Return a socket that listens at the IP address `host`, or on every interface if that is "".

    Raises:
        OSError: If it cannot, as when the port is taken.
    """
    is_dual = not host and socket.has_dualstack_ipv6()
    family = socket.AF_INET6 if is_dual or ":" in host else socket.AF_INET
    return socket.create_server(
        (host, port), family=family, backlog=socket.SOMAXCONN, dualstack_ipv6=is_dual
    )


def listen_on_other_port(
    address: tuple[object, ...], family: int, masters_port: int, *, dualstack: bool = False
) -> socket.socket:
    """The system's choice of a port may be the one that the master has yet to take."""

    def listen() -> socket.socket:
        return socket.create_server(
            address, family=family, dualstack_ipv6=dualstack, backlog=socket.SOMAXCONN
        )

    if (listener := listen()).getsockname()[1] != masters_port:
        return listener
    with listener:  # held meanwhile, so that the next is another
        return listen()


def _listen_as_gloo_would(masters_port: int) -> socket.socket | None:
    """Listen at the address of this host's name. None if that cannot serve other hosts."""
    with contextlib.suppress(OSError, UnicodeError):
        found = socket.getaddrinfo(socket.gethostname(), 0, type=socket.SOCK_STREAM)
        for family, _, _, _, address in found:
            with contextlib.suppress(OSError):
                listener = listen_on_other_port(address, family, masters_port)  # the first to bind
                if not is_loopback(str(address[0])):
                    return listener
                listener.close()
                break
    return None


def connect(address: str, port: int, seconds: float) -> socket.socket | None:
    try:
        ipaddress.ip_address(address)  # it comes from the store, and is not looked up
        return socket.create_connection((address, port), seconds) if port else None
    except (OSError, ValueError, OverflowError):
        return None


def _with_address(address: str) -> str | None:
    try:
        return _by_address().get(ipaddress.ip_address(address.partition("%")[0]).packed)
    except (OSError, ValueError):
        return None


def _towards(peer: str) -> str | None:
    try:
        family = socket.AF_INET6 if ipaddress.ip_address(peer).version == 6 else socket.AF_INET
        with socket.socket(family, socket.SOCK_DGRAM) as probe:
            probe.connect((peer, 9))  # only looks up the route: nothing is sent
            return _with_address(probe.getsockname()[0])
    except (OSError, ValueError):
        return None


def _by_address() -> dict[bytes, str]:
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
    rows = map(str.split, read_proc("net/if_inet6").splitlines())
    return names | {bytes.fromhex(row[0]): row[-1] for row in rows}


def get_random_port(default: int = 1337) -> int:
    """Return a port that was free just now; `default` only if no socket can be opened."""
    for family in (socket.AF_INET, socket.AF_INET6):
        try:
            with socket.socket(family) as probe:
                probe.bind(("", 0))
                port: int = probe.getsockname()[1]
                return port
        except OSError:
            continue
    return default


_FEWEST_OTHERS = 10  # the standard streams, and torch's listeners and event loops
_ROOM_FOR_OTHERS = 512


def make_room(connections: int, world_size: int) -> bool:
    """Raise the soft limit as far as is useful, or say that even the hard one is too low.

    Return whether there is room for one more connection to each rank.
    """
    if sys.platform == "win32":
        return True
    import resource

    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    # With a second group, and the links of this round and the last.
    wanted = 2 * (connections + world_size) + _ROOM_FOR_OTHERS
    if soft == resource.RLIM_INFINITY or soft >= wanted:
        return True
    wanted = wanted if hard == resource.RLIM_INFINITY else min(wanted, hard)
    with contextlib.suppress(ValueError, OSError):  # macOS has a cap below its hard limit
        resource.setrlimit(resource.RLIMIT_NOFILE, (wanted, hard))
        soft = wanted
    if soft < connections + _FEWEST_OTHERS:
        raise ConfigError(
            f"With {world_size} ranks this process needs over {connections} open files, but "
            f"{socket.gethostname()} allows it {soft} (`ulimit -Hn`). Have the hard limit raised; "
            "under Slurm it is that of slurmd, and of the shell that submits the job."
        )
    return soft >= connections + world_size + _ROOM_FOR_OTHERS // 4

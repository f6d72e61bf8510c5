"""This host's side of the network: its interfaces, free ports, and the limit on connections."""

from __future__ import annotations

import contextlib
import ipaddress
import os
import socket
import sys

from mlenv.core.fields import is_loopback
from mlenv.errors import ConfigError
from mlenv.runtime.interfaces import by_address, named_for_gloo

TIME_TO_TRY_HOST = 4.0  # enough for TCP to repeat a lost request twice
# Choosing an interface for gloo


class InterfaceTrial:
    """Finds out whether hosts reach each other at the addresses where their gloo would listen.

    Gloo listens at the address of its host's name. On stock Debian that is loopback, and elsewhere
    it may be on a second network; gloo then hangs. So each host listens there first, and another
    tries it with `is_cut_off()`. If any fails, all name the interface that has reached the master.

    `place` is this host's address and port for that, or `("", 0)` if it has none to try.
    """

    def __init__(self, *, uses_gloo: bool = True, masters_port: int = 0) -> None:
        self._may_choose = uses_gloo and not named_for_gloo(os.environ)
        self._listener = _listen_as_gloo_would(masters_port) if self._may_choose else None
        self.place: tuple[str, int] = ("", 0)
        if self._listener:
            self.place = self._listener.getsockname()[:2]

    def close(self) -> None:
        if self._listener:
            self._listener.close()

    def interface(self, address: str, peer: str, *, has_failed: bool) -> str | None:
        """Return the interface that gloo must be told to use; None if its own choice will do.

        Args:
            address: This host's, on the route to the master. It may be empty.
            peer: The address of another host; empty if there is none.
            has_failed: Whether the trial has failed on any host.
        """
        if not self._may_choose or not peer:
            return None
        if self._listener and not has_failed:
            return None
        if address and not is_loopback(address):
            return _with_address(address)
        return _towards(peer)


def is_cut_off(address: str, port: int, seconds: float) -> bool:
    """Tell whether another host's `InterfaceTrial` is out of reach. It may have no address."""
    if not address:
        return False
    connection = connect(address, port, seconds)
    if connection is None:
        return True
    connection.close()
    return False


def _listen_as_gloo_would(masters_port: int) -> socket.socket | None:
    """Listen at the first usable address of this host's name, unless that is loopback."""
    try:
        found = socket.getaddrinfo(socket.gethostname(), 0, type=socket.SOCK_STREAM)
    except (OSError, UnicodeError):
        return None
    for family, _, _, _, address in found:
        try:
            listener = listen_on_other_port(address, family, masters_port)
        except OSError:
            continue
        if is_loopback(str(address[0])):
            listener.close()
            return None
        return listener
    return None


def _with_address(address: str) -> str | None:
    """Return the interface that has this IP address."""
    try:
        return by_address().get(ipaddress.ip_address(address.partition("%")[0]).packed)
    except (OSError, ValueError):
        return None


def _towards(peer: str) -> str | None:
    """Return the interface through which the system would reach this IP address."""
    try:
        family = socket.AF_INET6 if ipaddress.ip_address(peer).version == 6 else socket.AF_INET
        with socket.socket(family, socket.SOCK_DGRAM) as probe:
            probe.connect((peer, 9))  # only looks up the route: nothing is sent
            return _with_address(probe.getsockname()[0])
    except (OSError, ValueError):
        return None


# Sockets and ports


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
    """Listen on a port of the system's choice, but not the one that the master has yet to take."""

    def listen_on_any_port() -> socket.socket:
        return socket.create_server(
            address, family=family, dualstack_ipv6=dualstack, backlog=socket.SOMAXCONN
        )

    listener = listen_on_any_port()
    if listener.getsockname()[1] != masters_port:
        return listener
    with listener:  # held meanwhile, so that the next is another
        return listen_on_any_port()


def connect(address: str, port: int, seconds: float) -> socket.socket | None:
    """Connect to an IP address that another process has posted; None if that fails."""
    if not port:
        return None
    try:
        ipaddress.ip_address(address)  # anybody can write to the store, so no name is looked up
        return socket.create_connection((address, port), seconds)
    except (OSError, ValueError, OverflowError):
        return None


def get_random_port(default: int = 1337) -> int:
    """Return a TCP port that was free just now. Another program may still take it first.

    Args:
        default: What to return if no socket can be opened at all.

    Example:
        port = env.get_random_port()  # in the parent, which hands it to every rank
    """
    for family in (socket.AF_INET, socket.AF_INET6):
        try:
            with socket.socket(family) as probe:
                probe.bind(("", 0))
                port: int = probe.getsockname()[1]
                return port
        except OSError:
            continue
    return default


# The limit on open files

_FEWEST_OTHERS = 10  # the standard streams, and torch's listeners and event loops
_ROOM_FOR_OTHERS = 512


def make_room(connections: int, world_size: int) -> bool:
    """Raise the soft limit on open files as far as is useful for `connections`.

    Returns:
        Whether there is also room for the watch's link to each rank.

    Raises:
        ConfigError: Even the hard limit is too low.
    """
    if sys.platform == "win32":
        return True
    import resource

    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    # With a second group, and the links of this `init()` and the last.
    wanted = 2 * (connections + world_size) + _ROOM_FOR_OTHERS
    if soft == resource.RLIM_INFINITY or soft >= wanted:
        return True
    if hard != resource.RLIM_INFINITY:
        wanted = min(wanted, hard)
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

"""Serving torch's TCP store, and connecting to one.

Every client is made in two steps: `reach()` finds out with a plain socket that something listens,
and `Route.connect()` opens torch's client. Torch alone would retry by itself, print each try, and
hide why it fails.
"""

from __future__ import annotations

import contextlib
import errno
import os
import select
import socket
import struct
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from datetime import timedelta

import torch
import torch.distributed as dist

from mlenv.core.fields import LOOPBACK, is_loopback
from mlenv.core.process import borrowed_socket
from mlenv.rendezvous import network

# From 2.16 libuv is the only server, and asking for the other draws a warning.
_HAS_ONLY_LIBUV = torch.__version__ >= "2.16.dev0"
_LIBUV_TAKES_SOCKETS = torch.__version__ >= "2.8"
_TIME_TO_REACH = 3.0


# Serving


def serve(
    host: str, port: int, descriptor: int | None = None, *, use_libuv: bool | None = None
) -> dist.Store:
    """Return a store that listens on `port`.

    Args:
        host: The name by which clients know the store. At 127.x.x.x it listens there only.
        port: The port, also if there is a `descriptor`.
        descriptor: A socket that already listens, which the store takes over.
        use_libuv: Which of torch's two servers to prefer. By default, the one that torch would.

    Raises:
        RuntimeError: Torch's, as when the port is taken.
    """
    if descriptor is None and binds_loopback(host):
        # Torch would listen on every interface, and its store has no authentication.
        with contextlib.suppress(OSError):
            descriptor = network.listen(host, port).detach()

    def start(use_libuv: bool) -> dist.Store:
        return dist.TCPStore(
            LOOPBACK if descriptor is None else host,
            port,
            is_master=True,
            timeout=timedelta(seconds=30),
            wait_for_workers=False,
            multi_tenant=True,  # a model from an earlier `init()` may keep that one's server up
            master_listen_fd=descriptor,
            use_libuv=use_libuv,
        )

    if _HAS_ONLY_LIBUV:
        return start(use_libuv=True)
    if use_libuv is None:
        use_libuv = _torch_would_use_libuv()
    if use_libuv and (descriptor is None or _LIBUV_TAKES_SOCKETS):
        try:
            return start(use_libuv=True)
        except RuntimeError:
            if descriptor is None and is_taken(port):
                raise  # otherwise this build of torch may lack the library
    return start(use_libuv=False)


def _torch_would_use_libuv() -> bool:
    default = "0" if sys.platform == "win32" else "1"
    return os.environ.get("USE_LIBUV", default) == "1"


def binds_loopback(host: str) -> bool:
    """Tell whether a store at `host` listens there only, and not on every interface."""
    return host.startswith("127.") and is_loopback(host)


def is_taken(port: int) -> bool:
    """Tell whether some socket holds `port`. Torch's error for that has no type of its own."""
    for family in (socket.AF_INET, socket.AF_INET6):
        try:
            socket.create_server(("", port), family=family).close()
        except OSError as error:
            if error.errno == errno.EADDRINUSE:
                return True
    return False


# Connecting


@dataclass(frozen=True)
class Route:
    """The way to a port at which something has just been seen to listen."""

    host: str
    port: int
    own_address: str  # this machine's IP address on the way there
    servers_address: str

    def connect(self, seconds: float, call_timeout: float | None = None) -> dist.Store:
        """Return a client of the store.

        Args:
            seconds: How long torch may take to connect.
            call_timeout: How long each later call may wait. By default, as long.

        Raises:
            RuntimeError: Torch's, if what listens does not answer as a store does.
        """
        # With no world size, a foreign job's store does not count this client as its own. Only a
        # server uses libuv, but a torch without it refuses the default for a client too.
        store = dist.TCPStore(
            self.host, self.port, timeout=timedelta(seconds=seconds), use_libuv=_HAS_ONLY_LIBUV
        )
        if call_timeout is not None:
            store.set_timeout(timedelta(seconds=call_timeout))
        return store


def reach(host: str, port: int) -> Route:
    """Try once whether something listens at `host` and `port`.

    Raises:
        OSError: With the reason why not. It is a `socket.gaierror` if the name is at fault.
    """
    with _plain_connection(host, port) as connection:
        return Route(host, port, connection.getsockname()[0], connection.getpeername()[0])


def is_listening(host: str, port: int) -> bool:
    try:
        reach(host, port)
    except OSError:
        return False
    return True


def wait_until_closed(host: str, port: int, seconds: float) -> None:
    """Give a store that is about to close up to `seconds` for it.

    Torch prints a stack trace if a store closes during a call.
    """
    with contextlib.suppress(OSError, ValueError), _plain_connection(host, port) as connection:
        select.select([connection], [], [], seconds)


def _plain_connection(host: str, port: int) -> socket.socket:
    try:
        connection = socket.create_connection((host, port), _TIME_TO_REACH)
    except UnicodeError as error:  # such as a name with an empty label
        raise socket.gaierror(str(error)) from None
    if connection.getsockname() == connection.getpeername():  # TCP lets a socket dial its own port
        # A plain close would keep the server from the port for a minute, in TIME_WAIT.
        connection.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
        connection.close()
        raise ConnectionRefusedError("Connection refused")
    return connection


class Connections:
    """The connections that this process opens to a port from now on, so that they can be cut.

    Torch has no way to close a client's connection, or to interrupt a call that waits on it.
    """

    def __init__(self, port: int | None) -> None:
        self._port = port
        self._earlier = {address for address, _ in self._open()}

    def cut(self) -> None:
        """Make the store calls that wait on them fail."""
        for address, connection in self._open():
            if address not in self._earlier:
                with contextlib.suppress(OSError):
                    connection.shutdown(socket.SHUT_RDWR)

    def _open(self) -> Iterator[tuple[object, socket.socket]]:
        """Yield each connection to the port, after the address of its end here."""
        if not self._port or not os.path.isdir("/dev/fd"):
            return
        for name in os.listdir("/dev/fd"):
            with contextlib.suppress(OSError), borrowed_socket(int(name)) as connection:
                is_tcp = connection.family in (socket.AF_INET, socket.AF_INET6)
                if is_tcp and connection.getpeername()[1] == self._port:
                    yield connection.getsockname(), connection

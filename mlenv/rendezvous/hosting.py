"""Opening, reaching and leaving torch's store."""

from __future__ import annotations

import contextlib
import errno
import os
import socket
import struct
import sys
import urllib.parse
from collections.abc import Iterator
from datetime import timedelta

import torch
import torch.distributed as dist

from mlenv.core.fields import LOOPBACK, is_loopback
from mlenv.core.process import borrowed_socket

# From 2.16 libuv is the only server, and asking for the other draws a warning.
_HAS_ONLY_LIBUV = torch.__version__ >= "2.16.dev0"


def _wants_libuv(url: str, descriptor: int | None) -> bool:
    if descriptor is not None and torch.__version__ < "2.8":
        return False  # only the older server can take over a socket there
    query = dict(urllib.parse.parse_qsl(url.partition("?")[2]))
    usual = "0" if sys.platform == "win32" else "1"
    return query.get("use_libuv", os.environ.get("USE_LIBUV", usual)) == "1"  # as torch decides


def is_taken(port: int) -> bool:
    """Tell whether some socket holds `port`. Torch's error for that has no type of its own."""
    for family in (socket.AF_INET, socket.AF_INET6):
        try:
            socket.create_server(("", port), family=family).close()
        except OSError as error:
            if error.errno == errno.EADDRINUSE:
                return True
    return False


def binds_loopback(host: str) -> bool:
    return host.startswith("127.") and is_loopback(host)


def serve(host: str, port: int, descriptor: int | None = None, url: str = "") -> dist.Store:
    """Return a store that listens on `port`, or raise torch's `RuntimeError`."""
    if descriptor is None and binds_loopback(host):
        # Torch would listen on every interface, and its store has no authentication.
        with contextlib.suppress(OSError):
            descriptor = socket.create_server((host, port), backlog=socket.SOMAXCONN).detach()

    def start(use_libuv: bool) -> dist.Store:
        return dist.TCPStore(
            LOOPBACK if descriptor is None else host,
            port,
            is_master=True,
            timeout=timedelta(seconds=30),
            wait_for_workers=False,
            multi_tenant=True,  # a model from an earlier round may keep that round's server up
            master_listen_fd=descriptor,
            use_libuv=use_libuv,
        )

    if _HAS_ONLY_LIBUV:
        return start(use_libuv=True)
    if _wants_libuv(url, descriptor):
        try:
            return start(use_libuv=True)
        except RuntimeError:
            if descriptor is None and is_taken(port):
                raise  # otherwise this build of torch may lack the library
    return start(use_libuv=False)


def probe(host: str, port: int) -> socket.socket:
    """Connect plainly. Torch would retry by itself, loudly, and hide the reason."""
    connection = socket.create_connection((host, port), timeout=3)
    if connection.getsockname() == connection.getpeername():  # TCP lets a socket dial its own port
        # A plain close would keep the master from the port for a minute, in TIME_WAIT.
        connection.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
        connection.close()
        raise ConnectionRefusedError("Connection refused")
    return connection


def connect(host: str, port: int, seconds: float) -> dist.Store:
    # With no world size, a foreign job's store does not count this client as its own. Only a
    # server uses libuv, but a torch without it refuses the default for a client too.
    timeout = timedelta(seconds=seconds)
    return dist.TCPStore(host, port, timeout=timeout, use_libuv=_HAS_ONLY_LIBUV)


def private_store() -> dist.Store:
    """Return a store for a world of one."""
    if hasattr(dist, "HashStore"):
        return dist.HashStore()
    return dist.TCPStore(LOOPBACK, 0, 1, True, use_libuv=_HAS_ONLY_LIBUV)  # Windows


class Connections:
    """This process's connections to a port, from now on. Torch has no way to close one."""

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
        for name in os.listdir("/dev/fd") if self._port and os.path.isdir("/dev/fd") else ():
            with contextlib.suppress(OSError), borrowed_socket(int(name)) as connection:
                if connection.getpeername()[1:2] == (self._port,):
                    yield connection.getsockname(), connection

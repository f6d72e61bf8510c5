"""Opening the store's port."""

from __future__ import annotations

import contextlib
import errno
import os
import socket
import sys
from datetime import timedelta

import torch
import torch.distributed as dist

from mlenv.parsers import LOOPBACK, is_loopback


def _uses_libuv(descriptor: int | None) -> bool:
    if descriptor is not None and torch.__version__ < "2.8":
        return False  # only the older server can take over a socket there
    # Torch's own rendezvous reads this variable, for builds that lack the library.
    return os.environ.get("USE_LIBUV", "0" if sys.platform == "win32" else "1") == "1"


def is_taken(port: int) -> bool:
    """Tell whether some socket holds `port`. Torch's error for that has no type of its own."""
    for family in (socket.AF_INET, socket.AF_INET6):
        try:
            socket.create_server(("", port), family=family).close()
        except OSError as error:
            if error.errno == errno.EADDRINUSE:
                return True
    return False


def serve(host: str, port: int, descriptor: int | None = None) -> dist.Store:
    """Return a store that listens on `port`, or raise torch's `RuntimeError`."""
    if descriptor is None and host.startswith("127.") and is_loopback(host):
        # Torch would listen on every interface, and its store has no authentication.
        with contextlib.suppress(OSError):
            descriptor = socket.create_server((host, port), backlog=socket.SOMAXCONN).detach()
    return dist.TCPStore(
        LOOPBACK if descriptor is None else host,
        port,
        is_master=True,
        timeout=timedelta(seconds=30),
        wait_for_workers=False,
        multi_tenant=True,  # a model from an earlier round may keep that round's server up
        master_listen_fd=descriptor,
        use_libuv=_uses_libuv(descriptor),
    )

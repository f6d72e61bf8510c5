"""Keeping a port for the ranks' store."""

from __future__ import annotations

import contextlib
import socket
import sys
from collections.abc import Iterator

from mlenv.errors import warn


@contextlib.contextmanager
def reserve_port(preferred: int) -> Iterator[int]:
    """Hold a port during the block: `preferred` if it is free, or any if that is 0.

    The socket is bound but does not listen. So the ranks' store can still bind there, and the
    kernel gives the port to nobody else.
    """
    with socket.socket() as holder, contextlib.ExitStack() as stack:
        try:
            if preferred and sys.platform == "linux":
                # SO_REUSEADDR passes over a last job's connections in TIME_WAIT, but also over
                # another `mlenv run`'s reservation. A Unix socket's name serves as a lock for that.
                lock = stack.enter_context(socket.socket(socket.AF_UNIX))
                lock.bind(f"\0mlenv-port-{preferred}")
                holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
            holder.bind(("", preferred))
        except OSError:
            holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 0)
            holder.bind(("", 0))
            instead = holder.getsockname()[1]
            warn(f"MASTER_PORT={preferred} is not free, so the ranks meet at {instead}.")
        port = holder.getsockname()[1]
        holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        if sys.platform != "linux":
            holder.close()  # elsewhere the second bind would fail
        yield port

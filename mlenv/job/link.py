"""One connection that carries messages, a line each."""

from __future__ import annotations

import contextlib
import socket
import threading
import weakref
from collections.abc import Sequence
from typing import Generic, TypeVar

from mlenv.core import wire
from mlenv.core.process import after_fork
from mlenv.core.wire import Message

_TIME_TO_SEND = 1.0
_CHUNK = 1 << 16
_sockets: weakref.WeakSet[socket.socket] = weakref.WeakSet()

_Sent = TypeVar("_Sent", bound=Message)
_Received = TypeVar("_Received", bound=Message)


def keep_from_children(connection: socket.socket) -> socket.socket:
    """Have a forked child close this socket. A DataLoader worker would hide its rank's death."""
    _sockets.add(connection)
    return connection


@after_fork
def _close_in_child() -> None:
    for inherited in list(_sockets):
        inherited.close()


class Link(Generic[_Sent, _Received]):
    """One end of a connection. Any thread may send, and one receives the given `kinds`."""

    def __init__(self, connection: socket.socket, kinds: Sequence[type[_Received]]) -> None:
        self.socket = keep_from_children(connection)
        self._kinds = kinds
        self._unfinished_line = b""
        self._sending = threading.Lock()
        with contextlib.suppress(OSError):  # it is closed already, or is a Unix socket
            connection.settimeout(_TIME_TO_SEND)
            connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)

    def send(self, message: _Sent) -> None:
        """Send a message, or else break the link, which `receive()` then reports at both ends.

        A link that went on without the message would leave the other side waiting for it.
        """
        with self._sending:
            try:
                self.socket.sendall(wire.encode(message).encode() + b"\n")
            except OSError:
                with contextlib.suppress(OSError):
                    self.socket.shutdown(socket.SHUT_RDWR)

    def receive(self) -> list[_Received] | None:
        """Return what has arrived, or None once the other side has gone."""
        try:
            data = self.socket.recv(_CHUNK)
        except (BlockingIOError, TimeoutError):
            return []
        except OSError:
            return None
        *lines, self._unfinished_line = (self._unfinished_line + data).split(b"\n")
        if not data or len(self._unfinished_line) > wire.SIZE_LIMIT:
            return None
        messages = [wire.decode(line, *self._kinds) for line in lines]
        return [message for message in messages if message is not None]


class StopSignal:
    """Ends another thread's `select()`, by making `socket` readable for good."""

    def __init__(self) -> None:
        self.socket, self._other_end = map(keep_from_children, socket.socketpair())

    def send(self) -> None:
        self._other_end.close()


def is_open(connection: socket.socket) -> bool:
    """Tell whether the process at the other end still holds it. What it has sent is dropped."""
    try:
        connection.setblocking(False)
        while connection.recv(_CHUNK):
            pass
    except OSError as error:
        return isinstance(error, BlockingIOError)
    return False

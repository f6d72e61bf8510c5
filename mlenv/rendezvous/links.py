"""What a roll call leaves to the running job: a link from each rank to the one that led it.

The store would do for that only in part. Waiting on it takes a thread that cannot be stopped, and
torch prints a stack trace for each such thread when rank 0 ends first, as it may in a healthy job.
"""

from __future__ import annotations

import contextlib
import socket
import threading
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import TypeVar

from mlenv.rendezvous import protocol

_TIME_TO_SEND = 1.0

_Message = TypeVar("_Message")


class Link:
    """Carries messages as the roll call does, one a line."""

    def __init__(self, connection: socket.socket) -> None:
        self.socket = connection
        connection.settimeout(_TIME_TO_SEND)
        self._unfinished, self._sending = b"", threading.Lock()
        with contextlib.suppress(OSError):
            connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)

    def send(self, message: object) -> None:
        with self._sending, contextlib.suppress(OSError):  # `receive` reports the end
            self.socket.sendall(protocol.encode(message).encode() + b"\n")

    def receive(self, *kinds: type[_Message]) -> list[_Message] | None:
        """Return what has arrived, or None once the other side has gone."""
        try:
            data = self.socket.recv(1 << 16)
        except OSError:
            return None
        *lines, self._unfinished = (self._unfinished + data).split(b"\n")
        if not data or len(self._unfinished) > protocol.SIZE_LIMIT:
            return None
        return [message for line in lines if (message := protocol.decode(line, *kinds))]


class Listener:
    """The leader's end. Its port is open only during the roll call."""

    def __init__(self, host: str) -> None:
        both = not host and socket.has_dualstack_ipv6()
        family = socket.AF_INET6 if both else socket.AF_INET
        self._socket = socket.create_server(
            (host, 0), family=family, dualstack_ipv6=both, backlog=socket.SOMAXCONN
        )
        self._socket.setblocking(False)
        self.port: int = self._socket.getsockname()[1]
        self.links: list[Link] = []

    def accept_waiting(self) -> None:
        with contextlib.suppress(OSError):
            while True:
                self.links.append(Link(self._socket.accept()[0]))

    def close(self) -> None:
        self._socket.close()


@dataclass(frozen=True)
class Meeting:
    nonce: str
    link: Link  # to the leader, which has one to itself too
    leader: int
    leader_place: str
    # Only the leader has these:
    links: Sequence[Link]
    places: Mapping[int, str]  # each rank's host and pid

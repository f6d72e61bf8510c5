"""What a roll call leaves to the running job: a TCP link from each rank to each coordinator.

The master coordinates, and the last rank stands in when the master has left or does not answer.

The store would do for that only in part. Waiting on it takes a thread that cannot be stopped, and
torch prints a stack trace for each such thread when rank 0 ends first, as it may in a healthy job.
"""

from __future__ import annotations

import contextlib
import socket
import threading
import time
import weakref
from collections.abc import Sequence
from typing import Generic, NamedTuple, TypeVar

from mlenv.core.process import after_fork
from mlenv.core.wording import name_ranks
from mlenv.errors import RendezvousError
from mlenv.rendezvous import network, protocol
from mlenv.rendezvous.protocol import Hello, Message

_TIME_TO_SEND = 1.0
_sockets: weakref.WeakSet[socket.socket] = weakref.WeakSet()

_Sent = TypeVar("_Sent", bound=Message)
_Received = TypeVar("_Received", bound=Message)


def keep_from_children(connection: socket.socket) -> socket.socket:
    """A DataLoader worker that kept a socket open would hide its rank's death."""
    _sockets.add(connection)
    return connection


class Link(Generic[_Sent, _Received]):
    """Carries messages as the roll call does, one a line."""

    def __init__(self, connection: socket.socket, kinds: Sequence[type[_Received]]) -> None:
        self.socket, self._kinds = keep_from_children(connection), kinds
        connection.settimeout(_TIME_TO_SEND)
        self._unfinished, self._sending = b"", threading.Lock()
        with contextlib.suppress(OSError):
            connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)

    def send(self, message: _Sent) -> None:
        """Send a message, or else break the link, which `receive()` then reports at both ends.

        A link that went on without the message would leave the other side waiting for it.
        """
        with self._sending:
            try:
                self.socket.sendall(protocol.encode(message).encode() + b"\n")
            except OSError:
                with contextlib.suppress(OSError):
                    self.socket.shutdown(socket.SHUT_RDWR)

    def receive(self) -> list[_Received] | None:
        """Return what has arrived, or None once the other side has gone."""
        try:
            data = self.socket.recv(1 << 16)
        except (BlockingIOError, TimeoutError):
            return []
        except OSError:
            return None
        *lines, self._unfinished = (self._unfinished + data).split(b"\n")
        if not data or len(self._unfinished) > protocol.SIZE_LIMIT:
            return None
        return [message for line in lines if (message := protocol.decode(line, *self._kinds))]


def _is_open(connection: socket.socket) -> bool:
    """Tell whether the process at the other end lives. What it has sent is dropped."""
    try:
        connection.setblocking(False)
        while connection.recv(1 << 16):
            pass
    except OSError as error:
        return isinstance(error, BlockingIOError)
    return False


class Peer(NamedTuple):
    hello: Hello
    socket: socket.socket


class Listener:
    """A coordinator's end. Its port is open only during the roll call."""

    def __init__(self, host: str, masters_port: int) -> None:
        both = not host and socket.has_dualstack_ipv6()
        family = socket.AF_INET6 if both else socket.AF_INET
        self._socket = network.listen_on_other_port((host, 0), family, masters_port, dualstack=both)
        self._socket.setblocking(False)
        self.port: int = self._socket.getsockname()[1]
        self._unnamed: list[Link[Hello, Hello]] = []

    def accept_waiting(self) -> None:
        with contextlib.suppress(OSError):
            while True:
                self._unnamed.append(Link(self._socket.accept()[0], [Hello]))
                self._unnamed[-1].socket.setblocking(False)

    def peers(self, nonce: str, size: int, seconds: float) -> dict[int, Peer]:
        """Close the port, and return the links of this round's ranks that have come in time."""
        peers, end = dict[int, Peer](), time.monotonic() + seconds
        while len(peers) < size and time.monotonic() < end:
            self.accept_waiting()
            for link in self._unnamed:
                for hello in link.receive() or ():
                    if hello.nonce == nonce and hello.rank < size:
                        peers.setdefault(hello.rank, Peer(hello, link.socket))
            named = {peer.socket for peer in peers.values()}
            self._unnamed = [link for link in self._unnamed if link.socket not in named]
            time.sleep(0 if len(peers) == size else 0.001)
        self.close()
        return peers

    def close(self) -> None:
        self._socket.close()
        for link in self._unnamed:
            link.socket.close()


class Links:
    """One rank's. After their round they stay open, to show which of its processes still live."""

    hello: Hello

    def __init__(self) -> None:
        self.coordinators: dict[int, socket.socket] = {}  # by rank, the master first
        self.peers: dict[int, Peer] = {}  # only a coordinator has these, and one is itself
        self.listener: Listener | None = None
        self.masters_pid = 0  # if it is rank 0 and on this host

    def connect(self, hello: Hello, places: Sequence[tuple[int, str, int]], seconds: float) -> None:
        """Reach each coordinator: a rank, address and port. That fails behind a port forwarding."""
        self.hello = hello
        for rank, address, port in places:
            if not (connection := network.connect(address, port, seconds)):
                break
            self.coordinators[rank] = connection
            Link[Hello, Hello](connection, ()).send(hello)

    def settle(self, count: int, size: int, seconds: float) -> None:
        """Keep the `count` coordinators that all of `size` ranks have reached."""
        for rank in list(self.coordinators)[count:]:
            self.coordinators.pop(rank).close()
        if self.listener:
            size = size if self.hello.rank in self.coordinators else 0
            self.peers = self.listener.peers(self.hello.nonce, size, seconds)
            if missing := set(range(size)) - self.peers.keys():
                raise RendezvousError(
                    f"The link of {name_ranks(missing)} has broken. See the output there."
                )

    def live_round(self) -> str:
        """Return the nonce, if the master still lives."""
        master = next(iter(self.coordinators.values()), None)
        return self.hello.nonce if master and _is_open(master) else ""

    def is_alive(self, rank: int) -> bool:
        return rank in self.peers and _is_open(self.peers[rank].socket)

    def close(self) -> None:
        for each in (*self.coordinators.values(), *(p.socket for p in self.peers.values())):
            each.close()
        if self.listener:
            self.listener.close()


@after_fork
def _close_in_child() -> None:
    for inherited in list(_sockets):
        inherited.close()

"""A coordinator's port, which is open until every rank has connected."""

from __future__ import annotations

import contextlib
import os
import selectors
import socket
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

from mlenv.core.threads import HiddenThread
from mlenv.core.wire import Message
from mlenv.job.link import Link, StopSignal, keep_from_children

WELCOME = b"+"  # the answer to a `Hello` that is accepted
_TIME_TO_END = 2.0


@dataclass(frozen=True)
class Hello(Message):
    """A rank's first message on a link."""

    token: str  # the listener's, which only those know who can read the job's store
    rank: int
    host: str
    pid: int
    is_local_master: bool


class Peer(NamedTuple):
    hello: Hello
    socket: socket.socket


class Listener:
    """Accepts one connection from each of `size` ranks, in a thread, until `close()`.

    It refuses a rank while `is_wanted()` is false. It listens at the IP address `host`, or on
    every interface if that is empty.
    """

    def __init__(self, host: str, size: int, is_wanted: Callable[[], bool]) -> None:
        self.token = os.urandom(8).hex()
        self.peers: list[Peer] = []  # only grows, so that another thread can follow it
        self._size = size
        self._is_wanted = is_wanted
        self._ranks: set[int] = set()
        is_dual = not host and socket.has_dualstack_ipv6()
        family = socket.AF_INET6 if is_dual or ":" in host else socket.AF_INET
        self._socket = socket.create_server(
            (host, 0), family=family, backlog=socket.SOMAXCONN, dualstack_ipv6=is_dual
        )
        keep_from_children(self._socket).setblocking(False)
        self.port: int = self._socket.getsockname()[1]
        self._stop_signal = StopSignal()
        self._thread = HiddenThread("listener", self._run, "some ranks may not be watched")

    def close(self) -> None:
        """Close the port. The peers' connections stay open."""
        self._stop_signal.send()
        self._thread.join(_TIME_TO_END)

    def _run(self) -> None:
        with self._socket, self._stop_signal.socket, selectors.DefaultSelector() as selector:
            selector.register(self._socket, selectors.EVENT_READ)
            selector.register(self._stop_signal.socket, selectors.EVENT_READ)
            with contextlib.suppress(OSError):  # as when the process has no more descriptors
                self._serve(selector)
            for key in selector.get_map().values():
                if key.data is not None:
                    key.data.socket.close()

    def _serve(self, selector: selectors.BaseSelector) -> None:
        while len(self.peers) < self._size:
            for key, _ in selector.select():
                if key.fileobj is self._stop_signal.socket:
                    return
                if key.fileobj is self._socket:
                    self._accept(selector)
                else:
                    self._read(selector, key.data)

    def _accept(self, selector: selectors.BaseSelector) -> None:
        with contextlib.suppress(BlockingIOError, ConnectionError):
            connection, _ = self._socket.accept()
            selector.register(connection, selectors.EVENT_READ, Link(connection, [Hello]))

    def _read(self, selector: selectors.BaseSelector, link: Link[Hello, Hello]) -> None:
        hellos = link.receive()
        if hellos == []:  # its line is not whole yet
            return
        selector.unregister(link.socket)
        self._answer(hellos[0] if hellos else None, link.socket)

    def _answer(self, hello: Hello | None, connection: socket.socket) -> None:
        if hello is None or not self._is_expected(hello):
            connection.close()
            return
        with contextlib.suppress(OSError):  # whoever reads the link next will notice
            connection.sendall(WELCOME)
        self._ranks.add(hello.rank)
        self.peers.append(Peer(hello, connection))

    def _is_expected(self, hello: Hello) -> bool:
        is_new_rank = hello.rank < self._size and hello.rank not in self._ranks
        return hello.token == self.token and is_new_rank and self._is_wanted()

"""The two threads of a running job. Both sleep on sockets, and neither calls torch's store."""

from __future__ import annotations

import contextlib
import os
import selectors
import socket
import weakref
from collections.abc import Sequence

from mlenv.core.threads import start_thread
from mlenv.rendezvous.links import Link, Meeting
from mlenv.runtime.messages import FROM_LEADER, FROM_RANKS, Goodbye, Hello, Part

_TICK = 0.25
_TIME_TO_END = 2.0
_LOSS = "the stall watch and stopping together are off"
_sockets: weakref.WeakSet[socket.socket] = weakref.WeakSet()


class Monitor:
    """Each rank's: it answers the leader whatever the program is doing."""

    def __init__(self, meeting: Meeting) -> None:
        self.meeting, self.send = meeting, meeting.link.send
        self.parts: Sequence[Part] = ()
        self.leaders_goodbye: Goodbye | None = None
        self._is_ending = False
        self._bell, self._ringer = socket.socketpair()
        self._ringer.setblocking(False)
        _sockets.update((meeting.link.socket, self._bell, self._ringer))

    def wake(self) -> None:
        """Safe in a signal handler."""
        with contextlib.suppress(OSError):
            self._ringer.send(b".")

    def start(self) -> None:
        self._thread = start_thread("monitor", self._run, _LOSS, self._give_up)

    def _give_up(self) -> None:
        self.send(Goodbye("has lost its monitor thread"))
        self.leaders_goodbye = self.leaders_goodbye or Goodbye()

    def _run(self) -> None:
        link = self.meeting.link
        with selectors.DefaultSelector() as selector, self._bell:
            selector.register(link.socket, selectors.EVENT_READ)
            selector.register(self._bell, selectors.EVENT_READ)
            while not self._is_ending:
                for key, _ in selector.select(_TICK):
                    if key.fileobj is self._bell:
                        self._bell.recv(4096)
                    elif (messages := link.receive(*FROM_LEADER)) is not None:
                        self._handle(messages)
                    else:
                        selector.unregister(link.socket)
                        self._handle([] if self.leaders_goodbye else [Goodbye()])
                for part in self.parts:
                    part.tick()

    def _handle(self, messages: Sequence[object]) -> None:
        for message in messages:
            if isinstance(message, Goodbye):
                self.leaders_goodbye = message
            for part in self.parts:
                part.handle(self.meeting.leader, message)

    def end(self, goodbye: Goodbye) -> None:
        self._is_ending = True
        self.wake()
        self._thread.join(_TIME_TO_END)
        self.send(goodbye)
        self._ringer.close()


class Coordinator:
    """The leader's: it decides for all. It ends when the leader's own monitor does."""

    def __init__(self, meeting: Meeting) -> None:
        self.meeting, self.size = meeting, len(meeting.places)
        self.parts: Sequence[Part] = ()
        self.hellos: dict[int, Hello] = {}
        self.gone: dict[int, Goodbye] = {}
        self._links: dict[int, Link] = {}
        _sockets.update(link.socket for link in meeting.links)

    def send(self, rank: int, message: object) -> None:
        if rank in self._links and rank not in self.gone:
            self._links[rank].send(message)

    def broadcast(self, message: object) -> None:
        # The leader comes last, since it may end the process on this message.
        for rank in sorted(self._links, key=lambda rank: rank == self.meeting.leader):
            self.send(rank, message)

    def start(self) -> None:
        self._thread = start_thread("coordinator", self._run, _LOSS, self._give_up)

    def _give_up(self) -> None:
        for link in self.meeting.links:
            link.send(Goodbye("has lost its coordinator thread"))

    def _run(self) -> None:
        ranks: dict[Link, int] = {}
        with selectors.DefaultSelector() as selector:
            for link in self.meeting.links:
                selector.register(link.socket, selectors.EVENT_READ, link)
            while self.meeting.leader not in self.gone:
                for key, _ in selector.select(_TICK):
                    if (messages := key.data.receive(*FROM_RANKS)) is None:
                        selector.unregister(key.fileobj)
                    for message in [Goodbye()] if messages is None else messages:
                        self._handle(key.data, ranks, message)
                for part in self.parts:
                    part.tick()
        self.broadcast(self.gone[self.meeting.leader])

    def _handle(self, link: Link, ranks: dict[Link, int], message: object) -> None:
        is_new = isinstance(message, Hello) and message.rank not in self._links
        if isinstance(message, Hello) and is_new and message.nonce == self.meeting.nonce:
            ranks[link], self._links[message.rank] = message.rank, link
            self.hellos[message.rank] = message
        if link not in ranks or ranks[link] in self.gone:
            return
        if isinstance(message, Goodbye):
            self.gone[ranks[link]] = message
        for part in self.parts:
            part.handle(ranks[link], message)

    def end(self) -> None:
        self._thread.join(_TIME_TO_END)


def _close_in_child() -> None:
    """A DataLoader worker that kept a link open would hide its rank's death."""
    for inherited in list(_sockets):
        inherited.close()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_close_in_child)

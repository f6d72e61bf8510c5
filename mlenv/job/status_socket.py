"""Both ends of the Unix socket at which a rank tells its own user where the job's ranks are.

The sockets are Linux's abstract ones: they are listed for each host, and leave no file behind.
"""

from __future__ import annotations

import contextlib
import os
import selectors
import socket
import sys
import time
import urllib.parse
from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

from mlenv.core.process import peer_of, read_proc
from mlenv.job.link import Link, keep_from_children
from mlenv.job.links import Member
from mlenv.job.messages import Status, Survey

_PREFIX = "mlenv-status"
_TIME_FOR_MASTER = 0.7  # after which its deputy is asked too
_TIME_TO_ANSWER = 3.0


class Address(NamedTuple):
    """All that must be known of a rank that does not answer."""

    user: int
    world: str  # the nonce of its roll call
    rank: int
    size: int
    pid: int
    job: str  # as `shortened()` gives it

    def __str__(self) -> str:
        return "/".join((f"\0{_PREFIX}", *map(str, self)))


def shortened(job: str) -> str:
    return urllib.parse.quote(job, safe="", errors="replace")[-40:]


def listen(member: Member, job: str) -> socket.socket | None:
    if sys.platform != "linux":
        return None
    address = Address(
        os.geteuid(), member.world, member.rank, member.size, os.getpid(), shortened(job)
    )
    with contextlib.suppress(OSError):
        listener = socket.create_server(str(address), family=socket.AF_UNIX)
        listener.setblocking(False)
        return keep_from_children(listener)
    return None


def accept(listener: socket.socket) -> socket.socket | None:
    with contextlib.suppress(OSError):
        return _if_own(listener.accept()[0])
    return None


def _if_own(connection: socket.socket) -> socket.socket | None:
    if peer_of(connection)[1] == os.geteuid():
        return connection
    connection.close()
    return None


def local_ranks() -> list[Address]:
    """Return those of every user."""
    found = set()
    for line in read_proc("net/unix").split("\n"):
        with contextlib.suppress(ValueError):
            user, world, rank, size, pid, job = line.partition(f" @{_PREFIX}/")[2].split("/")
            found.add(Address(int(user), world, int(rank), int(size), int(pid), job.strip()))
    return sorted(found)


def _connect(address: Address) -> socket.socket | None:
    connection = socket.socket(socket.AF_UNIX)
    connection.setblocking(False)
    if connection.connect_ex(str(address)) == 0:
        return _if_own(connection)
    connection.close()
    return None


class Answers:
    """What is known of the ranks of one `init()`."""

    def __init__(self, size: int = 0) -> None:
        self.size, self.statuses = size, dict[int, Status]()

    def add(self, status: Status) -> None:
        if status.state != "silent" or status.rank not in self.statuses:
            self.statuses[status.rank] = status

    def has_answered(self, rank: int) -> bool:
        return rank in self.statuses and self.statuses[rank].state != "silent"


def ask(addresses: Sequence[Address], *, whole: bool = True) -> dict[str, Answers]:
    """Ask these ranks, and through one of each world the rest, unless only theirs are wanted."""
    worlds: dict[str, Answers] = defaultdict(Answers)
    wanted: dict[str, set[int]] = defaultdict(set)
    gateways: dict[str, Link[Survey, Status]] = {}
    with selectors.DefaultSelector() as selector, contextlib.ExitStack() as stack:
        for address in addresses:
            worlds[address.world].size = address.size
            worlds[address.world].add(Status(address.rank, socket.gethostname(), address.pid))
            wanted[address.world].update(range(address.size) if whole else [address.rank])
            if connection := _connect(address):
                link = Link[Survey, Status](stack.enter_context(connection), [Status])
                selector.register(connection, selectors.EVENT_READ, (address.world, link))
        start, have_deputies = time.monotonic(), False
        while (elapsed := time.monotonic() - start) < _TIME_TO_ANSWER and not all(
            world.has_answered(rank) for name, world in worlds.items() for rank in wanted[name]
        ):
            for key, _ in selector.select(0.1):
                name, link = key.data
                if (statuses := link.receive()) is None:
                    selector.unregister(key.fileobj)
                for status in statuses or ():
                    worlds[name].add(status)
                is_all_here = sum(each.world == name for each in addresses) == worlds[name].size
                if statuses and whole and not is_all_here and name not in gateways:
                    gateways[name] = link
                    link.send(Survey())
            if elapsed > _TIME_FOR_MASTER and gateways and not have_deputies:
                have_deputies = True
                for link in gateways.values():
                    link.send(Survey(through_deputy=True))
    return dict(worlds)

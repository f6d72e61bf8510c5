"""Both ends of the Unix socket at which a rank tells its own user where the job's ranks are.

The sockets are Linux's abstract ones: they are listed for each host, and leave no file behind.
"""

from __future__ import annotations

import contextlib
import hashlib
import os
import selectors
import socket
import sys
import urllib.parse
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

from mlenv.core.process import peer_of, read_proc
from mlenv.core.waiting import Deadline
from mlenv.core.wording import grouped
from mlenv.job.link import Link, keep_from_children
from mlenv.job.messages import Survey
from mlenv.job.parts import Part
from mlenv.job.status import State, Status

_PREFIX = "mlenv-status"
# How the name of a world begins for which `mlenv run` answers, since its ranks may have no group.
BY_LAUNCHER = "run-"
# Both count from the last news, since a large job's answers take seconds to pass through one rank.
_TIME_FOR_MASTER = 0.7  # after which its backup is asked too
_TIME_TO_ANSWER = 3.0


class Address(NamedTuple):
    """All that must be known of a rank that does not answer."""

    user: int
    world: str  # see `links.Member`
    rank: int
    size: int
    pid: int
    job: str  # as `shortened()` gives it

    @classmethod
    def of(cls, world: str, rank: int, size: int, pid: int, job: str) -> Address:
        user = os.geteuid() if sys.platform == "linux" else 0
        return cls(user, world, rank, size, pid, shortened(job))

    def __str__(self) -> str:
        return "/".join((f"\0{_PREFIX}", *map(str, self)))


def name_for(world: str) -> str:
    """Return a short name for the world that this text stands for."""
    return hashlib.sha256(world.encode(errors="replace")).hexdigest()[:16]


def shortened(job: str) -> str:
    """Return a job's id in a form that fits into a socket's name."""
    return urllib.parse.quote(job, safe="", errors="replace")[-40:]


class StatusServer:
    """A rank's end, which its monitor's `selector` serves.

    Whoever connects is told `own_status()` at once. `on_survey` is to find out about the other
    ranks, and to `tell()` each answer.
    """

    def __init__(
        self,
        selector: selectors.BaseSelector,
        own_status: Callable[[], Status],
        on_survey: Callable[[Survey], object],
    ) -> None:
        self._selector = selector
        self._own_status = own_status
        self._on_survey = on_survey
        self._listener: socket.socket | None = None
        self._askers: list[Link[Status, Survey]] = []
        self._part = Part("status socket", "mlenv status no longer reaches this rank")

    def listen(self, address: Address) -> None:
        if sys.platform != "linux":
            return
        with contextlib.suppress(OSError):
            listener = socket.create_server(str(address), family=socket.AF_UNIX)
            listener.setblocking(False)
            self._listener = keep_from_children(listener)
            self._selector.register(listener, selectors.EVENT_READ, lambda: self._greet(listener))

    def tell(self, status: Status) -> None:
        for asker in self._askers:
            asker.send(status)

    def close(self) -> None:
        if self._listener:
            self._listener.close()
        for asker in self._askers:
            asker.socket.close()

    def _greet(self, listener: socket.socket) -> None:
        connection = self._part.run(accept, listener)
        if not self._part.is_on:
            self._selector.unregister(listener)
        elif connection:
            asker = Link[Status, Survey](connection, [Survey])
            self._askers.append(asker)
            self._selector.register(connection, selectors.EVENT_READ, lambda: self._read(asker))
            asker.send(self._own_status())

    def _read(self, asker: Link[Status, Survey]) -> None:
        surveys = asker.receive()
        if surveys is None:
            self._askers.remove(asker)
            self._selector.unregister(asker.socket)
            asker.socket.close()
            return
        for survey in surveys:
            self._on_survey(survey)


def accept(listener: socket.socket) -> socket.socket | None:
    with contextlib.suppress(OSError):
        return _if_own(listener.accept()[0])
    return None


def _if_own(connection: socket.socket) -> socket.socket | None:
    """Return the connection if this user has its other end, and else close it."""
    _, user = peer_of(connection)
    if user == os.geteuid():
        return connection
    connection.close()
    return None


# The end of `mlenv status`


def local_ranks() -> list[Address]:
    """Return the ranks on this host, of every user."""
    found = set()
    for line in read_proc("net/unix").split("\n"):
        with contextlib.suppress(ValueError):  # it is some other socket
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


class World:
    """What is known of the ranks of one default group."""

    def __init__(self, size: int = 0) -> None:
        self.size = size
        self.statuses: dict[int, Status] = {}

    def add(self, status: Status) -> None:
        """Take a status, unless it says less than the one that is known."""
        known = self.statuses.get(status.rank)
        if known is None or _weight(status) >= _weight(known):
            self.statuses[status.rank] = status

    def processes(self) -> set[tuple[str, int]]:
        return {(status.host, status.pid) for status in self.statuses.values() if status.pid}

    def fill_from(self, other: World) -> None:
        """Take the ranks that run on, outside this group."""
        for rank, status in other.statuses.items():
            known = self.statuses.get(rank)
            if status.is_live and (known is None or known.state in (State.LEFT, State.UNREACHED)):
                self.statuses[rank] = status


def _weight(status: Status) -> int:
    return {State.UNREACHED: 0, State.SILENT: 1}.get(status.state, 2)


class _Questioning:
    """Asks the ranks of one world that are on this host, and through the first the rest."""

    def __init__(self, addresses: Sequence[Address], *, whole: bool) -> None:
        self.world = World(addresses[0].size)
        here = {address.rank for address in addresses}
        self.unanswered = set(range(self.world.size)) if whole else here
        self._here = set(here)
        self._needs_survey = self.unanswered != here
        self._gateway: Link[Survey, Status] | None = None
        for address in addresses:
            self.world.add(Status(address.rank, socket.gethostname(), address.pid))

    def hear(self, link: Link[Survey, Status], status: Status) -> None:
        self.world.add(status)
        may_yet_answer = status.state is State.SILENT or (
            status.state is State.UNREACHED and status.rank in self._here
        )
        if not may_yet_answer:
            self.unanswered.discard(status.rank)
        if self._needs_survey and self._gateway is None:
            self._gateway = link
            link.send(Survey())

    def amount_known(self) -> int:
        """Return a number that grows when a rank is first heard of, and when it answers."""
        return len(self.world.statuses) - len(self.unanswered)

    def ask_backup(self) -> None:
        """Ask once, in case that the master is the rank that does not answer."""
        if self._needs_survey and self._gateway and self.unanswered:
            self._needs_survey = False
            self._gateway.send(Survey(through_backup=True))


def ask(addresses: Sequence[Address], *, whole: bool = True) -> dict[str, World]:
    """Ask these ranks, and with `whole` also the others of their worlds. Return each by name."""
    by_world = grouped((address.world, address) for address in addresses)
    in_groups = {address.pid for address in addresses if not address.world.startswith(BY_LAUNCHER)}
    questionings = {}
    for name, ranks in by_world.items():
        is_known = name.startswith(BY_LAUNCHER) and any(each.pid in in_groups for each in ranks)
        questionings[name] = _Questioning(ranks, whole=whole and not is_known)
    with selectors.DefaultSelector() as selector, contextlib.ExitStack() as connections:
        for address in addresses:
            if connection := _connect(address):
                link = Link[Survey, Status](connections.enter_context(connection), [Status])
                data = (questionings[address.world], link)
                selector.register(connection, selectors.EVENT_READ, data)
        deadline = Deadline(_TIME_TO_ANSWER)
        while deadline.left() > 0 and any(each.unanswered for each in questionings.values()):
            known = sum(each.amount_known() for each in questionings.values())
            _read_answers(selector)
            if sum(each.amount_known() for each in questionings.values()) > known:
                deadline = Deadline(_TIME_TO_ANSWER)
            elif deadline.elapsed() > _TIME_FOR_MASTER:
                for questioning in questionings.values():
                    questioning.ask_backup()
    return {name: questioning.world for name, questioning in questionings.items()}


def merged(worlds: Mapping[str, World]) -> list[World]:
    """Return each job once. A group knows more than its launcher, but only of the ranks in it."""
    jobs = [world for name, world in worlds.items() if not name.startswith(BY_LAUNCHER)]
    groups = list(jobs)
    for name, launchers in worlds.items():
        if not name.startswith(BY_LAUNCHER):
            continue
        same = [group for group in groups if group.processes() & launchers.processes()]
        if [group.size for group in same] == [launchers.size]:
            same[0].fill_from(launchers)
        elif not same:
            jobs.append(launchers)
    return jobs


def _read_answers(selector: selectors.BaseSelector) -> None:
    for key, _ in selector.select(0.1):
        questioning, link = key.data
        statuses = link.receive()
        if statuses is None:
            selector.unregister(key.fileobj)
            continue
        for status in statuses:
            questioning.hear(link, status)

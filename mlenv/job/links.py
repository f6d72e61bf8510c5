"""How the ranks of a group find each other: a TCP link from each rank to each coordinator.

The master coordinates, and the last rank is its backup for when it has left or does not answer.
Each of the two posts an `Offer` in the group's store, and every rank dials both.

The store itself would carry the job's messages only in part. Waiting on it takes a thread that
cannot be stopped, and torch prints a stack trace for each such thread when rank 0 ends first.
"""

from __future__ import annotations

import contextlib
import ipaddress
import os
import socket
import threading
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from mlenv.core import RELEASE, wire
from mlenv.core.fields import is_loopback
from mlenv.core.log import debug
from mlenv.core.process import read_proc
from mlenv.core.wire import Message
from mlenv.job.directory import Directory, StoreUnavailable
from mlenv.job.link import Link, is_open, keep_from_children
from mlenv.job.listener import WELCOME, Hello, Listener, Peer
from mlenv.runtime import dist

TIME_TO_DIAL = 4.0  # enough for TCP to repeat a lost request twice
_TIME_FOR_WELCOME = 30.0  # from a coordinator that thousands dial at once
_TIME_FOR_STORE_CALL = 2.0
_FIRST_PAUSE = 0.001
_LONGEST_PAUSE = 5.0


@dataclass(frozen=True)
class Offer(Message):
    """Where a coordinator listens."""

    address: str  # empty for that of the store's server, which each rank knows by its own route
    port: int  # 0 if it cannot coordinate
    token: str
    machine: str
    pid: int


@dataclass(frozen=True)
class Member:
    """A rank, as far as linking it takes."""

    world: str  # tells this group from the others that have ranks on the host
    rank: int
    size: int
    master: int = 0
    is_local_master: bool = False
    is_on_one_host: bool = False  # as are all ranks of the group, for certain
    has_room: bool = True  # for a connection to each rank, under the limit on open files

    @property
    def coordinators(self) -> list[int]:
        """The master, and then its backup."""
        last = self.size - 1
        return [last] if self.master == last else [self.master, last]


def _key(coordinator: int) -> str:
    """Ranks of another release, whose messages may differ, never find each other."""
    return f"{RELEASE}/{coordinator}"


def _machine() -> str:
    """Return a name for this machine. Cloned images share a host name, and containers a boot id."""
    return f"{socket.gethostname()} {read_proc('sys/kernel/random/boot_id').strip()}"


class Links:
    """One rank's connections: to the coordinators, and if it is one, from all ranks.

    They may come at any time after `connect()` has begun, and some may never come.
    """

    def __init__(self, member: Member) -> None:
        self.member = member
        self.coordinators: dict[int, socket.socket] = {}  # by rank
        self.masters_pid = 0  # if it is rank 0 and on this host
        self.is_complete = False  # every rank is linked, and every rank knows it
        self._listener: Listener | None = None
        self._is_cancelled = threading.Event()
        self._store_call = threading.Lock()
        self._tried: set[str] = set()  # the tokens of offers that have led nowhere

    @property
    def peers(self) -> Sequence[Peer]:
        """The ranks that have dialled this one, in that order. One of them is itself."""
        return self._listener.peers if self._listener else ()

    @property
    def may_have_peers(self) -> bool:
        """Tell whether this rank coordinates, or may yet come to."""
        if self._is_cancelled.is_set():
            return bool(self.peers)
        return self.member.size > 1 and self.member.rank in self.member.coordinators

    def connect(
        self,
        get_store: Callable[[], dist.Store | None],
        *,
        is_store_fresh: bool,
        time_to_dial: float = TIME_TO_DIAL,
    ) -> None:
        """Link this rank. Return once it is, or it cannot be, or after `cancel()`.

        Args:
            get_store: Returns the group's store, and None once the group has ended.
            is_store_fresh: Whether no earlier group has used these keys. Otherwise an offer that
                leads nowhere may be such a group's, and a better one is awaited.
            time_to_dial: How long a coordinator's host may take to answer.
        """

        def get_wanted_store() -> dist.Store | None:
            return None if self._is_cancelled.is_set() else get_store()

        with contextlib.closing(Directory(get_wanted_store, self._store_call)) as directory:
            try:
                own_address = directory.open()
                if self.member.rank in self.member.coordinators:
                    offer = self._listen(own_address, directory, lambda: get_store() is not None)
                    directory.post(_key(self.member.rank), wire.encode(offer))
                self._dial_all(directory, is_store_fresh, time_to_dial)
            except StoreUnavailable as error:
                debug("rank %d stops looking for coordinators: %s", self.member.rank, error)

    def _listen(self, address: str, directory: Directory, is_wanted: Callable[[], bool]) -> Offer:
        is_private = directory.host.startswith("127.") or self.member.is_on_one_host
        is_beside_store = bool(directory.host) and (
            is_loopback(address) or address == directory.servers_address
        )
        if not directory.host:
            host = address
        elif is_private and is_loopback(address):
            host = directory.servers_address  # nobody else has a use for the port
        else:
            host = ""
        if self.member.has_room and not self._is_cancelled.is_set():
            with contextlib.suppress(OSError, RuntimeError):
                self._listener = Listener(host, self.member.size, is_wanted)
        if self._is_cancelled.is_set():  # meanwhile, and so without closing the port
            self.cancel()
        return Offer(
            address="" if is_beside_store else address,
            port=self._listener.port if self._listener else 0,
            token=self._listener.token if self._listener else "",
            machine=_machine(),
            pid=os.getpid(),
        )

    def _dial_all(self, directory: Directory, is_store_fresh: bool, seconds: float) -> None:
        awaited = self.member.coordinators
        pause = _FIRST_PAUSE
        while not self._is_cancelled.is_set():
            for rank in list(awaited):
                offer = wire.decode(directory.look_up(_key(rank)) or b"", Offer)
                if offer is None or offer.token in self._tried:
                    continue
                self._dial(rank, offer, directory.servers_address, seconds)
                if rank in self.coordinators or is_store_fresh:
                    awaited.remove(rank)
            if not awaited:
                return
            self._is_cancelled.wait(pause)
            pause = min(1.5 * pause, _LONGEST_PAUSE)

    def _dial(self, rank: int, offer: Offer, servers_address: str, seconds: float) -> None:
        """Try one coordinator. That fails behind a port forwarding, for one."""
        member = self.member
        is_on_this_host = offer.machine == _machine()
        if not offer.port or (is_loopback(offer.address) and not is_on_this_host):
            return
        hello = Hello(
            offer.token, member.rank, socket.gethostname(), os.getpid(), member.is_local_master
        )
        try:
            self.coordinators[rank] = _greet(
                offer.address or servers_address, offer, hello, seconds
            )
        except TimeoutError:
            debug("rank %d has no answer from coordinator %d", member.rank, rank)
        except (OSError, ValueError, OverflowError) as error:
            debug("rank %d cannot link to coordinator %d: %s", member.rank, rank, error)
            self._tried.add(offer.token)
        else:
            debug("rank %d is linked to coordinator %d", member.rank, rank)
            if rank == member.master == 0 and is_on_this_host:
                self.masters_pid = offer.pid

    def cancel(self) -> None:
        """Make no further link."""
        self._is_cancelled.set()
        if self._listener:
            self._listener.close()

    def wait_for_store_call(self) -> None:
        """After `cancel()`, wait for a call of the store that has begun."""
        if self._store_call.acquire(timeout=_TIME_FOR_STORE_CALL):
            self._store_call.release()

    # For ranks that link at the same time, and can then add up what each has found

    def missing(self) -> list[int]:
        """Return for each coordinator 1 if this rank has no link to it, and else 0."""
        return [int(rank not in self.coordinators) for rank in self.member.coordinators]

    def settle(self, missing_anywhere: Sequence[float]) -> None:
        """Take the sum of `missing()` over all ranks. Ranks can only agree through whole links."""
        self.cancel()
        self.is_complete = not missing_anywhere[0]
        if not self.is_complete or not missing_anywhere[-1]:
            return
        backup = self.member.coordinators[-1]
        if connection := self.coordinators.pop(backup, None):
            connection.close()
        if self.member.rank == backup:
            self._close_peers()
            self._listener = None

    # After their group has ended, links show which of its processes still live

    def is_master_alive(self) -> bool:
        master = self.coordinators.get(self.member.master)
        return self.is_complete and master is not None and is_open(master)

    def is_alive(self, rank: int) -> bool:
        """Tell whether that rank's process lives. Only a coordinator knows."""
        return any(peer.hello.rank == rank and is_open(peer.socket) for peer in self.peers)

    def close(self) -> None:
        self.cancel()
        for connection in list(self.coordinators.values()):
            connection.close()
        self._close_peers()

    def _close_peers(self) -> None:
        for peer in self.peers:
            peer.socket.close()


def _greet(address: str, offer: Offer, hello: Hello, seconds: float) -> socket.socket:
    """Return a connection on which the coordinator has accepted `hello`."""
    ipaddress.ip_address(address)  # it comes from the store, and is not looked up
    connection = keep_from_children(socket.create_connection((address, offer.port), seconds))
    with contextlib.ExitStack() as on_failure:
        on_failure.callback(connection.close)
        Link[Hello, Hello](connection, ()).send(hello)
        connection.settimeout(_TIME_FOR_WELCOME)
        if connection.recv(len(WELCOME)) != WELCOME:
            raise ConnectionRefusedError("the offer is another group's")
        on_failure.pop_all()
    return connection

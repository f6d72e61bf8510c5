"""A rank's calls to the store."""

from __future__ import annotations

import contextlib
import socket
import threading
from dataclasses import replace
from datetime import timedelta
from typing import TypeVar

import torch.distributed as dist

from mlenv.core import wire
from mlenv.core.fields import is_loopback
from mlenv.core.waiting import Deadline, Overdue, wait_for
from mlenv.rendezvous import hosting, protocol
from mlenv.rendezvous.endpoint import Endpoint
from mlenv.rendezvous.protocol import Admission, Again, CheckIn, Fault, Go, Notice, Readiness
from mlenv.rendezvous.roster import another_job, another_release, duplicate_rank

_Answer = TypeVar("_Answer", bound=wire.Message)


class Attendee:
    """`check_in` and `confirm` block; the other methods are for the thread that watches them."""

    store: dist.Store

    def __init__(self, me: CheckIn, endpoint: Endpoint, deadline: Deadline) -> None:
        self.me = me
        self.obstacle = Fault("port", f"The master at {endpoint} does not answer.")
        self.found_open_roll_call = False
        self.masters_address = ""
        self._endpoint, self._deadline = endpoint, deadline
        self._given_up = threading.Event()
        self._awaited_key: str | None = None
        self._first_visit = True

    def disconnect(self) -> None:
        with contextlib.suppress(AttributeError):  # it never connected
            del self.store

    def port_held(self, holder: str) -> Fault:
        return Fault(
            "port",
            f"The port of {self._endpoint} is held by {holder}. "
            f"Set {self._endpoint.port_variable} to a free port on every rank.",
        )

    def find_open_roll_call(self) -> None:
        """For a master whose port is taken: a twin of the same job may have been quicker."""
        with contextlib.suppress(RuntimeError, Overdue):
            self._connect()
            notice = None
            while notice is None and not self._given_up.wait(0.02):
                notice = protocol.peek(self.store, protocol.NOTICE, Notice)
                self.obstacle = self._no_answer(notice) if notice else self.port_held("another job")
            self.found_open_roll_call = notice is not None and notice.is_open

    def connect_again(self) -> dist.Store | Fault:
        """Return a connection for the collector, which cannot share one that blocks."""
        try:
            return self._connect()
        except (RuntimeError, Overdue):
            return self.obstacle

    def check_in(self, was_here_before: bool, is_master: bool) -> Admission | Fault:
        self._first_visit = not was_here_before
        if was_here_before and not is_master:
            hosting.wait_until_closed(self._endpoint.host, self._endpoint.port, 0.05)
        while not self._given_up.is_set():
            try:
                self._connect()
                return self._take_ticket()
            except RuntimeError:
                # An earlier round's store has closed under us, or this one's master has died.
                if self._awaited_key is None:
                    self.obstacle = self.port_held("a program that is not torch's store")
                self._given_up.wait(0.05 if self._awaited_key else 1)
                self._awaited_key = None
            except Overdue:
                break
        return self.obstacle

    def confirm(self, admission: Admission, readiness: Readiness, seconds: float) -> Go | Fault:
        self.store.set_timeout(timedelta(seconds=seconds + 10))
        silence = f"The master at {self._endpoint} has stopped answering."
        self.obstacle = Fault("roll call", silence, is_consequence=True)
        try:
            protocol.Queue(protocol.round_prefix(admission.round)).post(self.store, readiness)
            return self._await(protocol.verdict_key(admission.round), Go)
        except RuntimeError:
            return self.obstacle

    def _reach(self) -> hosting.Route:
        return hosting.reach(self._endpoint.host, self._endpoint.port)

    def _connect(self) -> dist.Store:
        pause = 0.005
        while True:
            try:
                route = self._reach()
                break
            except OSError as error:
                self.obstacle = self._unreachable(error)
            if self._given_up.wait(pause) or self._deadline.left() <= 0:
                raise Overdue
            pause = min(pause * 1.2, 1.0, 0.02 + self._deadline.elapsed() / 20)
        self.me = replace(self.me, address=route.own_address)
        self.masters_address = route.servers_address
        self.obstacle = self.port_held("a program that does not answer as torch's store does")
        left = max(0, self._deadline.left())
        self.store = route.connect(max(1.0, min(left, 30)), call_timeout=left + 10)
        return self.store

    def _unreachable(self, error: Exception) -> Fault:
        endpoint, reason = self._endpoint, getattr(error, "strerror", None) or error
        if isinstance(error, socket.gaierror):
            return Fault(
                "name resolution",
                f"{self.me.host} cannot resolve the name of the master at {endpoint}: {reason}. "
                "Set MASTER_ADDR to a name or an IP address that every node knows.",
            )
        fix = "Check that rank 0 has started on that host, and that no firewall is in between."
        if is_loopback(endpoint.host):
            fix = "Check that rank 0 has started; if on another host, put that in MASTER_ADDR."
        elif isinstance(error, ConnectionRefusedError):
            fix += (
                " If rank 0 has MASTER_ADDR=127.0.0.1, it listens on loopback only: give every "
                "rank the same MASTER_ADDR."
            )
        return Fault("port", f"The master (rank 0) is absent at {endpoint}: {reason}. {fix}")

    def _take_ticket(self) -> Admission | Fault:
        while True:
            notice = protocol.peek(self.store, protocol.NOTICE, Notice)
            if notice and notice.excludes(self.me):
                self.obstacle = self.port_held(another_job(notice.launch_id, notice.master))
                return self.obstacle
            self.obstacle = self._no_answer(notice)
            left = max(0, int(self._deadline.left() * 1000))
            ticket = protocol.CHECK_INS.post(self.store, replace(self.me, milliseconds_left=left))
            answer: Admission | Again | Fault = self._await(
                protocol.CHECK_INS.answer(ticket), Admission, Again
            )
            if not isinstance(answer, Again):
                return answer

    def _no_answer(self, notice: Notice | None) -> Fault:
        """Return what it means if no answer comes."""
        if notice is None:
            return Fault(
                "port",
                f"A torch store listens at {self._endpoint}, but nobody takes the roll there. If "
                f"another job holds the port, set {self._endpoint.port_variable} to a free one. "
                "Otherwise rank 0 has not called init(); if it does not use mlenv, set "
                "MLENV_ROLL_CALL=0.",
            )
        if notice.is_open:
            master = f"{notice.master}, which takes the roll at {self._endpoint},"
            return Fault("roll call", f"The master on {master} does not answer. See its output.")
        if not self._first_visit:
            master = f"The master on {notice.master}"
            return Fault("roll call", f"{master} has not called init() again at {self._endpoint}.")
        fault = self.port_held(f"{another_job(notice.launch_id, notice.master)} that has started")
        holder = protocol.peek(self.store, protocol.holder_key(self.me.rank), CheckIn)
        if holder is None or holder.world_size != self.me.world_size:
            sizes = f"its world size differs from {self.me.size_origin}."
            return Fault("port", f"{fault.message} If it is this job, {sizes}")
        return Fault(
            "port", f"{fault.message} If it is this job: {duplicate_rank(holder, self.me)}"
        )

    def _await(self, key: str, *kinds: type[_Answer]) -> _Answer | Fault:
        self._awaited_key = key
        if self._given_up.is_set():
            return self.obstacle
        data = self.store.get(key)
        self._awaited_key = None
        if fault := wire.decode(data, Fault):
            with contextlib.suppress(RuntimeError):
                self.store.add(protocol.HEARD, 1)
            return fault
        if answer := wire.decode(data, *kinds):
            return answer
        if data.startswith(b'["Admission"'):
            master = f"The master at {self._endpoint}"
            return Fault("roll call", another_release(master, protocol.UNNAMED_RELEASE))
        return self.port_held("something that garbles the roll call")

    def read_notice(self) -> Notice | None:
        """Return how the roll call stands, through a second connection, as the first is blocked."""
        if self._awaited_key is None:
            return None
        with contextlib.suppress(Overdue, RuntimeError, OSError):
            return wait_for(
                lambda: protocol.peek(self._reach().connect(1), protocol.NOTICE, Notice),
                Deadline(0.5),
            )
        return None

    def give_up(self) -> None:
        """Make a blocked call return, by answering it ourselves."""
        self._given_up.set()
        if key := self._awaited_key:
            fault = Fault("roll call", f"Rank {self.me.rank} on {self.me.place} has given up.")

            def answer() -> None:
                self._reach().connect(1).compare_set(key, "", wire.encode(fault))

            with contextlib.suppress(Overdue, RuntimeError, OSError):
                wait_for(answer, Deadline(0.3))

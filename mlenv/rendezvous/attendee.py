"""A rank's calls to the store during the roll call, and what it means when one gets no answer.

The problem: a call of torch's store client can block past its own timeout, and ignores signals.
And silence has many causes, of which the user needs the right one: no master, a wrong name, or
another job.

What does not work: to close the client, for which torch has no method, or to leave the call behind.
A thread that comes back from torch while the interpreter exits aborts the process.

The solution: these calls run in a thread, which the rank watches under its own deadline. Before
each step, the thread notes a *diagnosis*: the fault to raise if that step never ends. To give up,
the rank writes the awaited answer itself, through a second connection, and so the call returns.
"""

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
from mlenv.core.log import debug
from mlenv.core.waiting import Deadline, Overdue, wait_for
from mlenv.rendezvous import hosting, protocol
from mlenv.rendezvous.endpoint import Endpoint
from mlenv.rendezvous.protocol import (
    CHECK_INS,
    Admission,
    Again,
    CheckIn,
    Fault,
    Go,
    Notice,
    Readiness,
    Withdrawal,
)
from mlenv.rendezvous.roster import another_job, duplicate_rank

_Answer = TypeVar("_Answer", bound=wire.Message)

_MARGIN = 10.0  # by which torch's timeout exceeds our deadline, so that ours comes first
_MOST_TIME_TO_CONNECT = 30.0  # for torch's client, once the port has answered
_TIME_TO_CLOSE = 0.05  # for the store of the last roll call


class Attendee:
    """One rank's client of the roll call.

    A method that blocks returns a `Fault` if it fails: the master's, or else `diagnosis` itself.
    """

    def __init__(self, me: CheckIn, endpoint: Endpoint, deadline: Deadline) -> None:
        self.me = me
        self.diagnosis = Fault("port", f"The master at {endpoint} does not answer.")
        self.route: hosting.Route | None = None  # once the port has answered
        self._endpoint = endpoint
        self._deadline = deadline
        self._store: dist.Store | None = None
        self._has_given_up = threading.Event()
        self._awaited_key: str | None = None  # while a call waits for it

    @property
    def is_connected(self) -> bool:
        return self._store is not None

    @property
    def store(self) -> dist.Store:
        if self._store is None:
            raise RuntimeError("the roll call has been closed")
        return self._store

    def disconnect(self) -> None:
        self._store = None

    # What blocks

    def check_in(self, *, was_here_before: bool, is_master: bool) -> Admission | Fault:
        """Connect, say who this rank is, and wait until every rank has."""
        if was_here_before and not is_master:
            hosting.wait_until_closed(self._endpoint.host, self._endpoint.port, _TIME_TO_CLOSE)
        while not self._has_given_up.is_set():
            try:
                self._connect()
                return self._post_check_in(was_here_before)
            except Overdue:
                break
            except RuntimeError:
                self._pause_after_lost_store()
        return self.diagnosis

    def _pause_after_lost_store(self) -> None:
        debug("rank %d has lost the store, and tries again", self.me.rank)
        if self._awaited_key is None:
            self.diagnosis = self._port_held_by("a program that is not torch's store")
            self._has_given_up.wait(1)
        else:  # the last roll call's store has closed under us, or this one's master has died
            self._has_given_up.wait(0.05)
        self._awaited_key = None

    def _post_check_in(self, was_here_before: bool) -> Admission | Fault:
        while True:
            notice = protocol.peek(self.store, protocol.NOTICE, Notice)
            if notice and notice.excludes(self.me):
                self.diagnosis = self._port_held_by(another_job(notice.launch_id, notice.master))
                return self.diagnosis
            self.diagnosis = self._why_unanswered(notice, was_here_before)

            left = max(0, int(self._deadline.left() * 1000))
            number = CHECK_INS.post(self.store, replace(self.me, milliseconds_left=left))
            debug("rank %d has checked in, and waits for the others", self.me.rank)
            answer: Admission | Again | Fault
            answer = self._await(CHECK_INS.answer_key(number), Admission, Again)
            if not isinstance(answer, Again):
                return answer

    def confirm(self, nonce: str, message: Readiness | Withdrawal) -> Go | Fault:
        """Post this rank's answer to its admission, and wait for the master's verdict."""
        self.store.set_timeout(timedelta(seconds=self.me.timeout + _MARGIN))
        silence = f"The master at {self._endpoint} has stopped answering."
        self.diagnosis = Fault("roll call", silence, is_consequence=True)
        try:
            protocol.confirmations(nonce).post(self.store, message)
            return self._await(protocol.verdict_key(nonce), Go)
        except RuntimeError:
            return self.diagnosis

    def finds_open_roll_call(self) -> bool:
        """Tell whether a roll call is going on at the port. It waits for a notice to appear."""
        with contextlib.suppress(RuntimeError, Overdue):
            self._connect()
            while not self._has_given_up.wait(0.02):
                if notice := protocol.peek(self.store, protocol.NOTICE, Notice):
                    self.diagnosis = self._why_unanswered(notice, was_here_before=False)
                    return notice.is_open
                self.diagnosis = self._port_held_by("another job")
        return False

    def connect_for_collector(self) -> dist.Store | Fault:
        """Return a client for the collector alone. `check_in()` opens another, which it blocks."""
        try:
            self._connect()
        except (RuntimeError, Overdue):
            return self.diagnosis
        return self.store

    def _connect(self) -> None:
        self.route = route = self._wait_for_port()
        debug("rank %d has reached the master's port from %s", self.me.rank, route.own_address)
        self.me = replace(self.me, address=route.own_address)
        self.diagnosis = self._port_held_by("a program that does not answer as torch's store does")
        left = max(0, self._deadline.left())
        time_to_connect = max(1.0, min(left, _MOST_TIME_TO_CONNECT))
        self._store = route.connect(time_to_connect, call_timeout=left + _MARGIN)

    def _wait_for_port(self) -> hosting.Route:
        """Try until something listens, or raise `Overdue`.

        Thousands of ranks may do this at once, so the pauses grow longer than those of `poll()`.
        """
        pause = 0.005
        while True:
            try:
                return self._reach()
            except OSError as error:
                self.diagnosis = self._why_unreachable(error)
            if self._has_given_up.wait(pause) or self._deadline.left() <= 0:
                raise Overdue
            pause = min(pause * 1.2, 0.02 + self._deadline.elapsed() / 20, 1.0)

    def _reach(self) -> hosting.Route:
        return hosting.reach(self._endpoint.host, self._endpoint.port)

    def _await(self, key: str, *kinds: type[_Answer]) -> _Answer | Fault:
        self._awaited_key = key  # first, so that `give_up()` either sees it or is seen
        if self._has_given_up.is_set():
            return self.diagnosis
        data = self.store.get(key)
        self._awaited_key = None
        if fault := wire.decode(data, Fault):
            with contextlib.suppress(RuntimeError):
                self.store.add(protocol.HEARD, 1)
            return fault
        if answer := wire.decode(data, *kinds):
            return answer
        self.diagnosis = self._port_held_by("something that garbles the roll call")
        return self.diagnosis

    # For the thread that watches. Both open a second connection, since the first is blocked.

    def read_notice(self) -> Notice | None:
        """Return how the roll call stands, if this rank waits in one."""
        if self._awaited_key is None:
            return None

        def read() -> Notice | None:
            return protocol.peek(self._reach().connect(1), protocol.NOTICE, Notice)

        try:
            return wait_for(read, Deadline(0.5))
        except (Overdue, RuntimeError, OSError):
            return None

    def give_up(self) -> None:
        """Make a method that blocks return."""
        self._has_given_up.set()
        key = self._awaited_key
        if key is None:
            return
        fault = Fault("roll call", f"Rank {self.me.rank} on {self.me.place} has given up.")

        def answer_unless_answered() -> None:
            self._reach().connect(1).compare_set(key, "", wire.encode(fault))

        with contextlib.suppress(Overdue, RuntimeError, OSError):
            wait_for(answer_unless_answered, Deadline(0.3))

    # Diagnoses

    def _port_held_by(self, holder: str) -> Fault:
        return Fault(
            "port",
            f"The port of {self._endpoint} is held by {holder}. "
            f"Set {self._endpoint.port_variable} to a free port on every rank.",
        )

    def _why_unreachable(self, error: OSError) -> Fault:
        endpoint = self._endpoint
        reason = error.strerror or error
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

    def _why_unanswered(self, notice: Notice | None, was_here_before: bool) -> Fault:
        """Return what it means if a check-in at a store with this notice gets no answer."""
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
        if was_here_before:
            master = f"The master on {notice.master}"
            return Fault("roll call", f"{master} has not called init() again at {self._endpoint}.")

        # A job has started here without this process, which may still be meant as its rank.
        job = another_job(notice.launch_id, notice.master)
        held = self._port_held_by(f"{job} that has started").message
        holder = protocol.peek(self.store, protocol.holder_key(self.me.rank), CheckIn)
        if holder is None or holder.world_size != self.me.world_size:
            sizes = f"its world size differs from {self.me.size_origin}."
            return Fault("port", f"{held} If it is this job, {sizes}")
        return Fault("port", f"{held} If it is this job: {duplicate_rank(holder, self.me)}")

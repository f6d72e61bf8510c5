"""The roll call as one rank lives it: perhaps host the store, check in, confirm."""

from __future__ import annotations

import atexit
import contextlib
import os
import socket
import threading
from collections import defaultdict
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field, replace
from datetime import timedelta
from typing import TypeVar

import torch
import torch.distributed as dist

from mlenv.core import RELEASE, wire
from mlenv.core.fields import LOCAL_RANK, MASTER_PORT, NODE_RANK, RANK, WORLD_SIZE, T, is_loopback
from mlenv.core.process import read_proc
from mlenv.core.values import Values
from mlenv.core.waiting import Deadline, Overdue, wait_for
from mlenv.detection.base import Launcher
from mlenv.errors import MlenvError, PresentRank, RendezvousError
from mlenv.job.links import Links, Member
from mlenv.registry.resolution import Resolution
from mlenv.registry.state import startup_environment
from mlenv.rendezvous import hosting, network, protocol
from mlenv.rendezvous.collector import (
    LINGER,
    Collector,
    another_job,
    another_release,
    duplicate_rank,
)
from mlenv.rendezvous.deadline import MeetingDeadline
from mlenv.rendezvous.endpoint import Endpoint
from mlenv.rendezvous.protocol import Admission, Again, CheckIn, Fault, Go, Notice, Readiness

# The collector's verdict comes at the deadline, and says more than a rank alone could.
_GRACE = 1.0
# How long a master that finds its port taken looks for a roll call of its own job there.
_TIME_TO_IDENTIFY = 1.5


@dataclass
class _Earlier:
    """What a process's roll calls leave to its next one."""

    visited: set[tuple[str, int]] = field(default_factory=set)
    store: dist.Store | None = None  # keeps serving the ranks that await the next `init()`
    links: Links | None = None  # of the last that ended well
    endpoint: tuple[str, int] | None = None


# By process: in a forked child, the destructor of the parent's store would wait for ever.
_earlier: dict[int, _Earlier] = defaultdict(_Earlier)


@atexit.register
def _close_kept_links() -> None:
    earlier = _earlier[os.getpid()]
    if earlier.links:
        earlier.links.close()
    earlier.links = None


def _error(
    fault: Fault, *, is_relayed: bool = False, present: Iterable[CheckIn] = ()
) -> RendezvousError:
    return RendezvousError(
        fault.message,
        check=fault.check,
        is_relayed=is_relayed,
        is_consequence=fault.is_consequence,
        present=sorted(PresentRank(each.rank, each.host, each.torch_version) for each in present),
    )


class RollCall:
    links: Links  # from `confirm()` on

    def __init__(
        self,
        resolution: Resolution,
        values: Values,
        endpoint: Endpoint,
        timeout: float,
        *,
        uses_gloo: bool,
        gpus: str,
    ) -> None:
        self._resolution, self._values, self._endpoint = resolution, values, endpoint
        self._deadline = MeetingDeadline(timeout)
        self._server: dist.Store | None = None
        self._collector: Collector | None = None
        self._earlier, self._place = _earlier[os.getpid()], (endpoint.host, endpoint.port)
        self._last = self._earlier.links if self._earlier.endpoint == self._place else None
        size = str(values[WORLD_SIZE].get())
        launch = next((source for source in resolution.launchers if source.launch_id), None)
        launch_size = launch.values.get(WORLD_SIZE) if launch else None
        is_whole_launch = launch_size is not None and launch_size.text == size
        self._launcher = launch.launcher if launch and is_whole_launch else Launcher()
        self._environ = resolution.inputs.inherited
        self._trial = network.InterfaceTrial(uses_gloo=uses_gloo, masters_port=endpoint.port)
        self._me = CheckIn(
            launch_id=launch.launch_id if launch else "",
            is_whole_launch=is_whole_launch,
            rank=values[RANK].get(),
            world_size=int(size),
            host=socket.gethostname(),
            pid=os.getpid(),
            machine=read_proc("sys/kernel/random/boot_id").strip(),
            node=values[NODE_RANK].text if NODE_RANK in values else "",
            address="",
            rank_origin=str(values[RANK]),
            size_origin=str(values[WORLD_SIZE]),
            torch_version=str(torch.__version__),
            milliseconds_left=0,
            release=RELEASE,
            milliseconds_a_step=int(timeout * 1000),
            trial_address=self._trial.place[0],
            trial_port=self._trial.place[1],
            gpus=gpus,
            last_round=self._last_round(),
        )
        self._attendee = Attendee(self._me, endpoint, self._deadline)

    def _last_round(self) -> str:
        """Return the nonce of this process's last roll call here, if its master still lives."""
        return self._last.member.world if self._last and self._last.is_master_alive() else ""

    def _is_master(self) -> bool:
        serves = self._launcher.serves_store(self._environ, self._endpoint.host)
        return self._me.rank == 0 if serves is None else serves

    def hosts_store(self) -> bool:
        return self._is_master() and not self._is_launchers_store()

    def check_in(self) -> Admission:
        is_master = self._is_master()
        port_is_taken = is_master and not self._start_collector()
        self.connections = hosting.Connections(self._endpoint.port)  # so not the collector's
        returning = self._place in self._earlier.visited
        if port_is_taken:
            with contextlib.suppress(Overdue):
                wait_for(
                    self._attendee.find_open_roll_call,
                    Deadline(min(_TIME_TO_IDENTIFY, self._deadline.left())),
                    interrupt=self._attendee.give_up,
                )
            if not self._attendee.found_open_roll_call:
                raise _error(self._attendee.obstacle)
        self._admission = self._wait(lambda: self._attendee.check_in(returning, is_master))
        self._earlier.visited.add(self._place)
        self._deadline = MeetingDeadline(self._deadline.seconds)
        self._refuse_another_release()
        return self._admission

    def _refuse_another_release(self) -> None:
        """Raise if the master runs another release. Not every release refuses this rank itself."""
        if self._admission.release != RELEASE:
            message = another_release(f"The master at {self._endpoint}", self._admission.release)
            error = _error(Fault("roll call", message))
            self.withdraw(error)
            raise error

    def confirm(
        self, readiness: Readiness, *, is_local_master: bool, has_room_for_links: bool
    ) -> Go:
        """Try the next node. Wait until every rank has its device, and they agree."""
        admission = self._admission
        is_cut_off = network.is_cut_off(
            admission.trial_address, admission.trial_port, self._time_to_try_host()
        )
        go = self._post(replace(readiness, is_cut_off=is_cut_off))
        self._trial.close()
        _close_kept_links()
        member = Member(
            world=admission.round,
            rank=self._me.rank,
            size=self._me.world_size,
            master=admission.master,
            is_local_master=is_local_master,
            has_room=has_room_for_links,
        )
        self.links = Links(member)
        return go

    def link(self) -> None:
        """Make the running job's links. They also tell the next roll call who still lives."""
        self.links.connect(
            lambda: self.store_for_torch() if hasattr(self._attendee, "store") else None,
            is_store_fresh=True,
            time_to_dial=self._time_to_try_host(),
        )

    def _time_to_try_host(self) -> float:
        return min(network.TIME_TO_TRY_HOST, self._deadline.seconds / 3)

    def _post(self, readiness: Readiness) -> Go:
        admission, seconds = self._admission, self._deadline.seconds
        return self._wait(lambda: self._attendee.confirm(admission, readiness, seconds))

    def withdraw(self, error: Exception) -> None:
        """Tell the others why this rank cannot go on."""
        check = error.check if isinstance(error, MlenvError) else "gpu"
        with contextlib.suppress(RendezvousError):
            self._post(Readiness(self._me.rank, "", "", "", str(error) or "an error", check))

    def interface_for_gloo(self, go: Go) -> str | None:
        """Return the one that reaches the master, if that of this host's name would not do."""
        address = self._attendee.me.address
        address = "" if address == self._attendee.masters_address else address
        return self._trial.interface(address, self._admission.peer, has_failed=go.use_routes)

    def store_for_torch(self) -> dist.Store:
        """Return a store with no keys in it."""
        prefix = f"{protocol.round_prefix(self._admission.round)}/torch"
        return dist.PrefixStore(prefix, self._attendee.store)

    def close(self, *, keep_links: bool) -> None:
        self._trial.close()
        if keep_links:
            self._earlier.links, self._earlier.endpoint = self.links, self._place
        elif hasattr(self, "links"):
            self.links.close()
        collector, server = self._collector, self._server
        self._collector = self._server = None
        self._attendee.disconnect()
        if collector is not None:
            collector.stop.set()
            collector.thread.join(1)
            if server and not collector.thread.is_alive() and collector.someone_awaits_next_round():
                self._earlier.store = server

    def _start_collector(self) -> bool:
        """Host the store, or use torchrun's. False means that something else has the port."""
        port = self._endpoint.port
        if self._is_launchers_store() and hosting.is_taken(port):
            store = self._wait(self._attendee.connect_again)
        else:
            try:
                store = self._server = hosting.serve(
                    self._endpoint.host, port, use_libuv=self._endpoint.use_libuv
                )
            except RuntimeError as error:
                if hosting.is_taken(port):
                    return False
                fix = f"Set {self._endpoint.port_variable} to another on every rank."
                message = f"Cannot listen on the port of {self._endpoint}: {error}. {fix}"
                raise _error(Fault("port", message)) from None
        self._earlier.store = None
        hosts = self._launcher.tasks_by_host(self._environ)
        self._collector = Collector(
            store,
            self._me,
            self._deadline,
            str(self._endpoint),
            hosts,
            self._loopback_hint(),
            self._last.is_alive if self._last and self._me.last_round else lambda _: False,
        )
        self._collector.start()
        return True

    def _loopback_hint(self) -> str:
        is_bound = self._server is not None and hosting.binds_loopback(self._endpoint.host)
        if not is_bound or self._resolution.on_one_node():
            return ""
        return (
            f" At {self._endpoint.host} the master listens on loopback only, where ranks that use "
            "its host name cannot reach it: give every rank that name in MASTER_ADDR."
        )

    def _is_launchers_store(self) -> bool:
        for source in self._resolution.launchers:
            if source.launcher.has_own_store(self._environ) and MASTER_PORT in source.values:
                # Scripts often overwrite MASTER_PORT, and the launcher does not listen there.
                started_with = startup_environment().text(MASTER_PORT.variable)
                return (started_with or source.values[MASTER_PORT].text) == str(self._endpoint.port)
        return False

    def _wait(self, work: Callable[[], T | Fault]) -> T:
        attendee = self._attendee
        try:
            result = wait_for(
                work,
                self._deadline,
                self._describe,
                grace=_GRACE,
                interrupt=attendee.give_up,
            )
        except Overdue:
            result = attendee.obstacle
        if not isinstance(result, Fault):
            return result
        relayed = result is not attendee.obstacle
        if not relayed and self._deadline.left() <= 0:
            message = f"Gave up after {self._deadline.seconds:g} s. {self._describe_obstacle()}"
            result = Fault(result.check, message)
        if self._collector is not None and self._collector.fault is not None:
            self._collector.thread.join(LINGER + 1)
            raise _error(result, present=self._collector.roster.present.values())
        raise _error(result, is_relayed=relayed)

    def _describe_obstacle(self) -> str:
        message = self._attendee.obstacle.message
        if self._server is not None and not self._attendee.me.address:
            message += f" This process is the master, and listens on {self._me.host}."
        return message

    def _describe(self) -> str | None:
        who = f"rank {self._me.rank}"
        notice = self._attendee.read_notice()
        if not (notice and notice.is_open):
            return f"{who} is still trying. {self._describe_obstacle()}"
        local_rank = self._values.get(LOCAL_RANK)
        if self._collector is None and local_rank and local_rank.get():
            return None  # one line for each node is enough
        hint = "".join(s.launcher.waiting_hint(self._environ) for s in self._resolution.launchers)
        hint += self._loopback_hint()
        missing = notice.status or "the others"
        return f"{who} is still waiting at {self._endpoint} for {missing}.{hint}"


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

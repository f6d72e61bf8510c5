"""The roll call as one rank lives it: perhaps host the store, check in, confirm."""

from __future__ import annotations

import atexit
import contextlib
import os
import socket
from collections import defaultdict
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field, replace

import torch
import torch.distributed as dist

from mlenv.core import RELEASE
from mlenv.core.fields import LOCAL_RANK, MASTER_PORT, NODE_RANK, RANK, WORLD_SIZE, T
from mlenv.core.process import read_proc
from mlenv.core.values import Values
from mlenv.core.waiting import Deadline, Overdue, wait_for
from mlenv.detection.base import Launcher
from mlenv.errors import MlenvError, PresentRank, RendezvousError
from mlenv.job.links import Links, Member
from mlenv.registry.resolution import Resolution
from mlenv.registry.state import startup_environment
from mlenv.rendezvous import hosting, network, protocol
from mlenv.rendezvous.attendee import Attendee
from mlenv.rendezvous.collector import LINGER, Collector
from mlenv.rendezvous.deadline import MeetingDeadline
from mlenv.rendezvous.endpoint import Endpoint
from mlenv.rendezvous.protocol import Admission, CheckIn, Fault, Go, Readiness
from mlenv.rendezvous.roster import another_release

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

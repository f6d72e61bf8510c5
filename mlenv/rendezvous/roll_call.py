"""Each rank's part of the roll call. `protocol.py` describes the messages."""

from __future__ import annotations

import contextlib
import os
import socket
from collections.abc import Callable, Iterable
from dataclasses import replace

import torch
import torch.distributed as dist

from mlenv.core import RELEASE
from mlenv.core.fields import LOCAL_RANK, MASTER_PORT, NODE_RANK, RANK, WORLD_SIZE, T
from mlenv.core.log import debug
from mlenv.core.process import read_proc
from mlenv.core.values import Values
from mlenv.core.waiting import Deadline, Overdue, wait_for
from mlenv.detection.base import Launcher
from mlenv.errors import MlenvError, PresentRank, RendezvousError
from mlenv.job.links import Links, Member
from mlenv.registry.resolution import Resolution
from mlenv.rendezvous import hosting, network, protocol
from mlenv.rendezvous.attendee import Attendee
from mlenv.rendezvous.collector import LINGER, Collector
from mlenv.rendezvous.deadline import MeetingDeadline
from mlenv.rendezvous.endpoint import Endpoint
from mlenv.rendezvous.history import History
from mlenv.rendezvous.protocol import (
    Admission,
    CheckIn,
    Fault,
    Go,
    LaunchIdentity,
    Readiness,
    Withdrawal,
)
from mlenv.rendezvous.roster import Roster

# The collector's verdict comes at the deadline, and says more than a rank alone could.
_GRACE = 1.0
# How long a master that finds its port taken looks for a roll call of its own job there.
_TIME_TO_IDENTIFY = 1.5


class RollCall:
    """One rank's way through one roll call, and the owner of what that opens.

    The steps are `check_in()`, then `confirm()` or `withdraw()`, and once the group stands,
    `link()`. The first two raise `RendezvousError`, and each has `timeout` seconds. On the master,
    `check_in()` also opens the store and starts the collector. `close()` comes with the end of the
    session, since torch goes on using the store.

    `gpus` names the GPUs that this rank is bound to, if other ranks may be bound to the same.
    """

    connections: hosting.Connections  # to the store, from `check_in()` on
    _admission: Admission  # from then on too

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
        self._resolution = resolution
        self._environ = resolution.variables.inherited
        self._values = values
        self._endpoint = endpoint
        self._address = (endpoint.host, endpoint.port)
        self._deadline = MeetingDeadline(timeout)
        self._history = History.of_this_process()
        self._last_links = self._history.links_at(self._address)
        self._trial = network.InterfaceTrial(uses_gloo=uses_gloo, masters_port=endpoint.port)
        self._server: dist.Store | None = None
        self._collector: Collector | None = None
        self._links: Links | None = None

        launch, self._launcher = _launch_of(resolution, values[WORLD_SIZE].get())
        self._me = self._introduce(launch, gpus)
        self._attendee = Attendee(self._me, endpoint, self._deadline)

    def _introduce(self, launch: LaunchIdentity, gpus: str) -> CheckIn:
        values = self._values
        trial_address, trial_port = self._trial.place
        return CheckIn(
            launch_id=launch.launch_id,
            is_whole_launch=launch.is_whole_launch,
            rank=values[RANK].get(),
            world_size=values[WORLD_SIZE].get(),
            host=socket.gethostname(),
            pid=os.getpid(),
            machine=read_proc("sys/kernel/random/boot_id").strip(),
            node=values[NODE_RANK].text if NODE_RANK in values else "",
            address="",  # which the attendee fills in, as it does the time that is left
            milliseconds_left=0,
            rank_origin=str(values[RANK]),
            size_origin=str(values[WORLD_SIZE]),
            torch_version=str(torch.__version__),
            release=RELEASE,
            timeout=self._deadline.seconds,
            trial_address=trial_address,
            trial_port=trial_port,
            gpus=gpus,
            last_nonce=self._last_links.member.world if self._last_links else "",
        )

    # The steps

    def check_in(self) -> Admission:
        """Wait until every rank has come, and return this one's place among them."""
        is_master = self._is_master()
        if is_master:
            self._start_collector()
        self.connections = hosting.Connections(self._endpoint.port)  # so not the collector's
        if is_master and self._collector is None:
            self._require_twin()

        was_here_before = self._address in self._history.visited
        self._admission = self._wait(
            lambda: self._attendee.check_in(was_here_before=was_here_before, is_master=is_master)
        )
        self._history.visited.add(self._address)
        self._deadline = MeetingDeadline(self._deadline.seconds)  # for the next step
        return self._admission

    def confirm(
        self, readiness: Readiness, *, is_local_master: bool, has_room_for_links: bool
    ) -> Go:
        """Try the next node. Then wait until every rank has its device, and they agree."""
        admission = self._admission
        is_cut_off = network.is_cut_off(
            admission.trial_address, admission.trial_port, self._time_to_try_host()
        )
        if is_cut_off:
            debug("rank %d cannot reach the node at %s", self._me.rank, admission.trial_address)
        go = self._post(replace(readiness, is_cut_off=is_cut_off))
        self._trial.close()
        self._history.close_links()
        member = Member(
            world=admission.nonce,
            rank=self._me.rank,
            size=self._me.world_size,
            master=admission.master,
            is_local_master=is_local_master,
            has_room=has_room_for_links,
        )
        self._links = Links(member)
        return go

    def withdraw(self, error: Exception) -> None:
        """Tell the others why this rank cannot go on."""
        debug("rank %d withdraws after %s", self._me.rank, type(error).__name__)
        check = error.check if isinstance(error, MlenvError) else "gpu"
        with contextlib.suppress(RendezvousError):
            self._post(Withdrawal(self._me.rank, check, str(error) or "an error"))

    def interface_for_gloo(self, go: Go) -> str | None:
        """Return the one that reaches the master, if that of this host's name would not do."""
        route = self._attendee.route
        assert route is not None
        # On the master's own host, that route tells nothing of the network.
        address = "" if route.own_address == route.servers_address else route.own_address
        return self._trial.interface(address, self._admission.peer, has_failed=go.use_routes)

    def store_for_torch(self) -> dist.Store:
        """Return the store, under a prefix that no earlier group has used."""
        prefix = protocol.torchs_prefix(self._admission.nonce)
        return dist.PrefixStore(prefix, self._attendee.store)

    @property
    def links(self) -> Links:
        """The running job's links, from `confirm()` on."""
        assert self._links is not None
        return self._links

    def link(self) -> None:
        """Make the running job's links. They also tell the next roll call who still lives."""
        self.links.connect(
            lambda: self.store_for_torch() if self._attendee.is_connected else None,
            is_store_fresh=True,
            time_to_dial=self._time_to_try_host(),
        )

    def close(self, *, keep_links: bool) -> None:
        """Let go of the store. With `keep_links`, those stay open for the next roll call."""
        self._trial.close()
        if keep_links:
            self._history.links = self._links
            self._history.address_of_links = self._address
        elif self._links:
            self._links.close()
        self._attendee.disconnect()
        self._stop_collector()

    def _post(self, message: Readiness | Withdrawal) -> Go:
        return self._wait(lambda: self._attendee.confirm(self._admission.nonce, message))

    def _time_to_try_host(self) -> float:
        return min(network.TIME_TO_TRY_HOST, self._deadline.seconds / 3)

    # What only the master does

    def _is_master(self) -> bool:
        serves = self._launcher.serves_store(self._environ, self._endpoint.host)
        return self._me.rank == 0 if serves is None else serves

    def hosts_store(self) -> bool:
        return self._is_master() and not self._is_launchers_store()

    def _is_launchers_store(self) -> bool:
        """Tell whether the launcher serves a store at the endpoint, as torchrun does."""
        for source in self._resolution.launchers:
            if source.launcher.has_own_store(self._environ) and MASTER_PORT in source.values:
                # Scripts often overwrite MASTER_PORT, and the launcher does not listen there.
                started_with = self._resolution.variables.at_start.text(MASTER_PORT.variable)
                return (started_with or source.values[MASTER_PORT].text) == str(self._endpoint.port)
        return False

    def _start_collector(self) -> None:
        """Take the roll in our store or the launcher's, unless something else has the port."""
        store: dist.Store | None
        if self._is_launchers_store() and hosting.is_taken(self._endpoint.port):
            debug("rank %d takes the roll in the launcher's store", self._me.rank)
            store = self._wait(self._attendee.connect_for_collector)
        else:
            store = self._server = self._serve()
        if store is None:
            return
        self._history.server = None
        self._collector = Collector(
            store,
            Roster(self._me, self._launcher.tasks_by_host(self._environ)),
            self._deadline,
            where=str(self._endpoint),
            hint=self._loopback_hint(),
            is_alive=self._last_links.is_alive if self._last_links else lambda _: False,
        )
        self._collector.start()

    def _serve(self) -> dist.Store | None:
        """Return a new store, or None if the port is taken."""
        endpoint = self._endpoint
        debug("rank %d opens the store, and takes the roll", self._me.rank)
        try:
            return hosting.serve(endpoint.host, endpoint.port, use_libuv=endpoint.use_libuv)
        except RuntimeError as error:
            if hosting.is_taken(endpoint.port):
                return None
            fix = f"Set {endpoint.port_variable} to another on every rank."
            message = f"Cannot listen on the port of {endpoint}: {error}. {fix}"
            raise _error(Fault("port", message)) from None

    def _require_twin(self) -> None:
        """Raise unless the port's holder takes a roll call.

        It may then be a second rank 0 of this job. To check in there tells every rank of that.
        """
        debug("rank %d finds the port taken", self._me.rank)
        attendee = self._attendee
        deadline = Deadline(min(_TIME_TO_IDENTIFY, self._deadline.left()))
        with contextlib.suppress(Overdue):
            if wait_for(attendee.finds_open_roll_call, deadline, interrupt=attendee.give_up):
                return
        raise _error(attendee.diagnosis)

    def _stop_collector(self) -> None:
        collector = self._collector
        server = self._server
        self._collector = self._server = None
        if collector is None:
            return
        collector.stop.set()
        collector.thread.join(1)
        if server and not collector.thread.is_alive() and collector.someone_awaits_next_roll_call():
            self._history.server = server

    # Waiting, and saying what for

    def _wait(self, work: Callable[[], T | Fault]) -> T:
        """Run a method of the attendee under the deadline, and raise its fault."""
        attendee = self._attendee
        try:
            result = wait_for(
                work, self._deadline, self._describe_wait, grace=_GRACE, interrupt=attendee.give_up
            )
        except Overdue:
            result = attendee.diagnosis
        if isinstance(result, Fault):
            raise self._error_for(result)
        return result

    def _error_for(self, fault: Fault) -> RendezvousError:
        is_from_collector = fault is not self._attendee.diagnosis
        if not is_from_collector and self._deadline.left() <= 0:
            message = f"Gave up after {self._deadline.seconds:g} s. {self._diagnosis()}"
            fault = Fault(fault.check, message)
        if self._collector is None or self._collector.fault is None:
            return _error(fault, is_relayed=is_from_collector)
        self._collector.thread.join(LINGER + 1)  # so that the others hear it before the store goes
        return _error(fault, present=self._collector.roster.present.values())

    def _diagnosis(self) -> str:
        message = self._attendee.diagnosis.message
        if self._server is not None and self._attendee.route is None:
            message += f" This process is the master, and listens on {self._me.host}."
        return message

    def _describe_wait(self) -> str | None:
        who = f"rank {self._me.rank}"
        notice = self._attendee.read_notice()
        if notice is None or not notice.is_open:
            return f"{who} is still trying. {self._diagnosis()}"
        local_rank = self._values.get(LOCAL_RANK)
        if self._collector is None and local_rank is not None and local_rank.get() > 0:
            return None  # one line for each node is enough
        hints = [each.launcher.waiting_hint(self._environ) for each in self._resolution.launchers]
        hint = "".join(hints) + self._loopback_hint()
        missing = notice.status or "the others"
        return f"{who} is still waiting at {self._endpoint} for {missing}.{hint}"

    def _loopback_hint(self) -> str:
        is_bound = self._server is not None and hosting.binds_loopback(self._endpoint.host)
        if not is_bound or self._resolution.on_one_node():
            return ""
        return (
            f" At {self._endpoint.host} the master listens on loopback only. If some ranks are on "
            "other machines, or use its host name, give every rank that name in MASTER_ADDR."
        )


def _launch_of(resolution: Resolution, world_size: int) -> tuple[LaunchIdentity, Launcher]:
    """Return this process's launch, and the launcher whose layout holds for the whole world.

    Where a launch is only a part of the world, that is a launcher which knows nothing.
    """
    source = next((each for each in resolution.launchers if each.launch_id), None)
    if source is None:
        return LaunchIdentity(launch_id="", is_whole_launch=False), Launcher()
    size = source.values.get(WORLD_SIZE)
    is_whole = size is not None and size.text == str(world_size)
    launch = LaunchIdentity(launch_id=source.launch_id, is_whole_launch=is_whole)
    return launch, source.launcher if is_whole else Launcher()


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

"""The roll call as one rank lives it: perhaps host the store, check in, confirm."""

from __future__ import annotations

import contextlib
import os
import socket
from collections.abc import Callable, Iterable
from typing import TypeVar

import torch
import torch.distributed as dist

from mlenv.errors import PresentRank, RendezvousError
from mlenv.fields import LOCAL_RANK, MASTER_PORT, NODE_RANK, RANK, WORLD_SIZE
from mlenv.launchers.base import Launcher
from mlenv.registry.resolution import Resolution
from mlenv.registry.state import startup_environment, state
from mlenv.rendezvous import hosting, network, protocol
from mlenv.rendezvous.attendee import Attendee
from mlenv.rendezvous.collector import LINGER, Collector
from mlenv.rendezvous.endpoint import Endpoint
from mlenv.rendezvous.protocol import Admission, CheckIn, Fault, Readiness
from mlenv.rendezvous.waiting import Deadline, Overdue, wait_for
from mlenv.values import Values

# The collector's verdict comes at the deadline, and says more than a rank alone could.
_GRACE = 1.0
# How long a master that finds its port taken looks for a roll call of its own job there.
_TIME_TO_IDENTIFY = 1.5

_Result = TypeVar("_Result")


def _error(
    fault: Fault, *, is_relayed: bool = False, present: Iterable[CheckIn] = ()
) -> RendezvousError:
    return RendezvousError(
        fault.message,
        check=fault.check,
        is_relayed=is_relayed,
        is_echo=fault.is_echo,
        present=sorted(PresentRank(each.rank, each.host, each.torch_version) for each in present),
    )


class RollCall:
    def __init__(
        self,
        resolution: Resolution,
        values: Values,
        endpoint: Endpoint,
        timeout: float,
    ) -> None:
        self._resolution, self._values, self._endpoint = resolution, values, endpoint
        self._deadline = Deadline(timeout)
        self._server: dist.Store | None = None
        self._collector: Collector | None = None
        size = str(values[WORLD_SIZE].get())
        launch = next((source for source in resolution.launchers if source.launch_id), None)
        launch_size = launch.values.get(WORLD_SIZE) if launch else None
        is_whole_launch = launch_size is not None and launch_size.text == size
        self._launcher = launch.launcher if launch and is_whole_launch else Launcher()
        self._environ = resolution.inputs.inherited
        self._me = CheckIn(
            launch_id=launch.launch_id if launch else "",
            is_whole_launch=is_whole_launch,
            rank=values[RANK].get(),
            world_size=int(size),
            host=socket.gethostname(),
            pid=os.getpid(),
            machine=network.machine_id(),
            node=values[NODE_RANK].text if NODE_RANK in values else "",
            address="",
            rank_origin=str(values[RANK]),
            size_origin=str(values[WORLD_SIZE]),
            torch_version=str(torch.__version__),
            milliseconds_left=0,
        )
        self._attendee = Attendee(self._me, endpoint, self._deadline)

    @property
    def address(self) -> str:
        return self._attendee.me.address

    def check_in(self) -> Admission:
        serves = self._launcher.serves_store(self._environ, self._endpoint.host)
        leads = self._me.rank == 0 if serves is None else serves
        port_is_taken = leads and not self._start_collector()
        place = (self._endpoint.host, self._endpoint.port)
        returning = place in state.visited_endpoints
        if port_is_taken:
            with contextlib.suppress(Overdue):
                wait_for(
                    self._attendee.find_open_roll_call,
                    Deadline(min(_TIME_TO_IDENTIFY, self._deadline.left())),
                    interrupt=self._attendee.give_up,
                )
            if not self._attendee.found_open_roll_call:
                raise _error(self._attendee.obstacle)
        self._admission = self._wait(lambda: self._attendee.check_in(returning, leads))
        state.note_visit(*place)
        return self._admission

    def confirm(self, readiness: Readiness) -> dist.Store:
        """Wait until every rank has its device, and return a store with no keys in it."""
        self._wait(lambda: self._attendee.confirm(self._admission, readiness))
        prefix = f"{protocol.round_prefix(self._admission.round)}/torch"
        return dist.PrefixStore(prefix, self._attendee.store)

    def withdraw(self, problem: str) -> None:
        """Tell the others why this rank cannot go on."""
        with contextlib.suppress(RendezvousError):
            self.confirm(Readiness(self._me.rank, "", "", "", problem or "an error"))

    def close(self) -> None:
        collector, server = self._collector, self._server
        self._collector = self._server = None
        self._attendee.disconnect()
        if collector is not None:
            collector.stop.set()
            collector.join(1)
            if server and not collector.is_alive() and collector.someone_awaits_next_round():
                state.keep_store(server)

    def _start_collector(self) -> bool:
        """Host the store, or use torchrun's. False means that something else has the port."""
        try:
            store = self._server = hosting.serve(self._endpoint.host, self._endpoint.port)
        except RuntimeError as error:
            if self._is_launchers_store():
                store = self._wait(self._attendee.connect_again)
            elif hosting.is_taken(self._endpoint.port):
                return False
            else:
                raise _error(
                    Fault(
                        "port",
                        f"Cannot listen on the port of {self._endpoint}: {error}. "
                        f"Set {self._endpoint.port_variable} to another on every rank.",
                    )
                ) from None
        state.keep_store(None)
        hosts = self._launcher.tasks_by_host(self._environ)
        self._collector = Collector(store, self._me, self._deadline, str(self._endpoint), hosts)
        self._collector.start()
        return True

    def _is_launchers_store(self) -> bool:
        for source in self._resolution.launchers:
            if source.launcher.has_own_store(self._environ) and MASTER_PORT in source.values:
                # Scripts often overwrite MASTER_PORT, and the launcher does not listen there.
                started_with = startup_environment().text(MASTER_PORT.variable)
                return (started_with or source.values[MASTER_PORT].text) == str(self._endpoint.port)
        return False

    def _wait(self, work: Callable[[], _Result | Fault]) -> _Result:
        attendee = self._attendee
        try:
            result = wait_for(
                work, self._deadline, self._describe, grace=_GRACE, interrupt=attendee.give_up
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
            self._collector.join(LINGER + 1)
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
        missing = notice.status or "the others"
        return f"{who} is still waiting at {self._endpoint} for {missing}.{hint}"

"""How the ranks of an attempt will reach each other: their master's port, and gloo's interface."""

from __future__ import annotations

import contextlib
import time

from mlenv.core.fields import is_loopback
from mlenv.launch.nodes import events
from mlenv.launch.nodes.attempt_state import AttemptState
from mlenv.launch.ports import reserve_port
from mlenv.launch.processes.layout import Layout
from mlenv.rendezvous.network import TIME_TO_TRY_HOST, InterfaceTrial, is_cut_off


class RanksNetwork:
    """Prepares this node's share of that when an attempt is proposed, and reads the others'."""

    def __init__(self, own_id: str, endpoint_host: str) -> None:
        self._own_id = own_id
        self._endpoint_host = endpoint_host
        self.trial = InterfaceTrial()
        self._is_cut_off_from: dict[str, bool] = {}  # each node is tried once
        self._master_port = contextlib.ExitStack()

    def prepare(self, attempt: AttemptState) -> events.Confirmed:
        """Reserve a port if this is node 0, and try the route to the next node.

        Each attempt has a new port, so the ranks of a frozen node cannot get into a later one.
        """
        members = list(attempt.members.values())
        number = list(attempt.members).index(self._own_id)
        earlier = self._master_port
        self._master_port = contextlib.ExitStack()
        with earlier:  # held until now, so that the new port is another
            port = self._master_port.enter_context(reserve_port(0)) if number == 0 else 0

        neighbour = members[(number + 1) % len(members)]
        if _spans_machines(attempt) and neighbour.id not in self._is_cut_off_from:
            self._is_cut_off_from[neighbour.id] = is_cut_off(
                neighbour.trial_address, neighbour.trial_port, TIME_TO_TRY_HOST
            )
        has_failed = self._is_cut_off_from.get(neighbour.id, False)
        return events.Confirmed(self._own_id, attempt.id, time.time(), port, has_failed)

    def layout(self, attempt: AttemptState, run_id: str) -> Layout:
        """Return where the ranks are, once all members have confirmed."""
        members = list(attempt.members.values())
        return Layout(
            sizes=[member.ranks for member in members],
            node_rank=list(attempt.members).index(self._own_id),
            master_addr=members[0].master_addr or self._endpoint_host,
            master_port=attempt.confirmed[members[0].id].master_port,
            run_id=run_id,
            interface=self._interface(attempt) if _spans_machines(attempt) else None,
        )

    def _interface(self, attempt: AttemptState) -> str | None:
        addresses = (member.address for member in attempt.members.values())
        peer = min(address for address in addresses if not is_loopback(address))
        has_failed = any(each.is_cut_off for each in attempt.confirmed.values())
        own_address = attempt.members[self._own_id].address
        return self.trial.interface(own_address, peer, has_failed=has_failed)


def _spans_machines(attempt: AttemptState) -> bool:
    addresses = {member.address for member in attempt.members.values()}
    return len(addresses) > 1 and not all(map(is_loopback, addresses))

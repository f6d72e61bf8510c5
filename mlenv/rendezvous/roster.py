"""What the ranks' messages add up to: who is missing, each one's place, and what does not fit."""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping

from mlenv.core import RELEASE
from mlenv.core.fields import is_loopback
from mlenv.core.wording import grouped, listed, name_ranks, who_has
from mlenv.rendezvous.protocol import Admission, CheckIn, Fault, Go, Readiness, Withdrawal
from mlenv.rendezvous.settings import disagreement

_Machine = tuple[str, str]  # a host name, and what tells apart machines that share it


def duplicate_rank(first: CheckIn, second: CheckIn) -> str:
    return (
        f"Rank {first.rank} is claimed twice: by {first.place} with {first.rank_origin}, and by "
        f"{second.place} with {second.rank_origin}. Give each process its own rank. Under a "
        "launcher, leave RANK unset: `export RANK=$SLURM_PROCID` in a batch script is 0 for all."
    )


def another_job(launch_id: str, master: str) -> str:
    if launch_id:
        return f"another job ({launch_id}, its master is on {master})"
    return f"another job (its master is on {master})"


def _machine_of(entry: CheckIn) -> _Machine:
    return entry.host, entry.machine


def _without_domain(host: str) -> str:
    return host.partition(".")[0]


class Roster:
    """The master's list of the ranks that have checked in, and of those that are ready.

    It only reasons: it has no store, thread or clock. `tasks_by_host` is the launcher's plan, if it
    has one, by which the hosts of absent ranks are named.
    """

    def __init__(self, master: CheckIn, tasks_by_host: Mapping[str, int]) -> None:
        self.master = master
        self.size = master.world_size
        self.present: dict[int, CheckIn] = {}
        self.ready: dict[int, Readiness] = {}
        self._tasks_by_host = tasks_by_host

    @property
    def is_complete(self) -> bool:
        return len(self.present) == self.size

    @property
    def is_ready(self) -> bool:
        return len(self.ready) == self.size

    def missing(self) -> str:
        """Say who is awaited."""
        if self.is_complete:
            late = sorted(self.present.keys() - self.ready.keys())
            places = listed([self.present[rank].place for rank in late])
            return f"{name_ranks(late)}, checked in from {places} but silent since"
        absent = name_ranks(rank for rank in range(self.size) if rank not in self.present)
        if hosts := self._hosts_that_lack_ranks():
            absent += f" on {listed(hosts)}"
        return f"{absent} ({len(self.present)} of {self.size} have checked in)"

    def _hosts_that_lack_ranks(self) -> list[str]:
        arrived = Counter(_without_domain(entry.host) for entry in self.present.values())
        expected = {_without_domain(host): tasks for host, tasks in self._tasks_by_host.items()}
        if not arrived.keys() <= expected.keys():
            return []  # the launcher knows the hosts by other names
        return [host for host, tasks in expected.items() if arrived[host] < tasks]

    # Checking in

    def add(self, arrival: CheckIn) -> Fault | None:
        """Enter a rank, or return why the job cannot start with it."""
        if arrival.release != RELEASE:
            return Fault("roll call", self._releases_differ(arrival))
        if arrival.world_size != self.size:
            return Fault("roll call", self._sizes_differ(arrival))
        if arrival.rank in self.present:
            return Fault("roll call", duplicate_rank(self.present[arrival.rank], arrival))
        self.present[arrival.rank] = arrival
        return None

    def _releases_differ(self, dissenter: CheckIn) -> str:
        return (
            f"Rank {dissenter.rank} on {dissenter.place} runs mlenv {dissenter.release}, which "
            f"cannot meet mlenv {RELEASE} of rank {self.master.rank} on {self.master.place}. "
            "Install one release on all nodes."
        )

    def _sizes_differ(self, dissenter: CheckIn) -> str:
        agreeing = name_ranks([self.master.rank, *self.present])
        return (
            f"World sizes differ: rank {dissenter.rank} on {dissenter.place} says "
            f"{dissenter.size_origin}, against {self.master.size_origin} of {agreeing} (rank "
            f"{self.master.rank} is on {self.master.place}). Give every rank the same "
            "WORLD_SIZE or, if these are two jobs, each its own MASTER_PORT."
        )

    def admissions(self, nonce: str) -> dict[int, Admission]:
        """Return each rank's place. Nodes, and the ranks within each, are numbered by rank."""
        nodes = self._nodes()
        peers = self._peers()
        admissions = {}
        for node_rank, node in enumerate(nodes):
            machine = _machine_of(node[0])
            # Each node's first rank tries the next node, so that any split of the network shows.
            tried = nodes[(node_rank + 1) % len(nodes)][0]
            is_elsewhere = _machine_of(tried) != machine
            earlier_on: Counter[str] = Counter()  # the same GPUs
            for local_rank, entry in enumerate(node):
                admissions[entry.rank] = Admission(
                    nonce=nonce,
                    local_rank=local_rank,
                    local_world_size=len(node),
                    node_rank=node_rank,
                    num_nodes=len(nodes),
                    master=self.master.rank,
                    peer=peers.get(machine, ""),
                    trial_address=tried.trial_address if is_elsewhere and local_rank == 0 else "",
                    trial_port=tried.trial_port,
                    place_on_gpus=earlier_on[entry.gpus] if entry.gpus else 0,
                )
                earlier_on[entry.gpus] += 1
        return admissions

    def _nodes(self) -> list[list[CheckIn]]:
        """Group the ranks by machine, and within one by the node that the launcher has named."""
        in_order = [self.present[rank] for rank in sorted(self.present)]
        nodes = grouped(((_machine_of(entry), entry.node), entry) for entry in in_order)
        return list(nodes.values())

    def _peers(self) -> dict[_Machine, str]:
        """Return for each machine an address whose route leads to the others; none for one."""
        machines = {_machine_of(entry) for entry in self.present.values()}
        if len(machines) == 1:
            return {}
        addresses = {
            _machine_of(entry): entry.address
            for entry in self.present.values()
            if not is_loopback(entry.address)
        }
        peers = {}
        for machine in machines:
            others = (address for owner, address in addresses.items() if owner != machine)
            # The only other may be the master's, whose ranks have come over loopback.
            peers[machine] = next(others, "") or addresses.get(machine, "")
        return peers

    # Confirming

    def add_confirmation(self, message: Readiness | Withdrawal) -> Fault | None:
        """Enter an admitted rank's answer. With the last, compare them all."""
        if isinstance(message, Withdrawal):
            who = f"Rank {message.rank} on {self.present[message.rank].place}"
            return Fault(message.check, f"{who} cannot start: {message.problem}")
        self.ready[message.rank] = message
        if not self.is_ready:
            return None
        return self._shared_gpu() or self._different_backends() or self._different_settings()

    def go(self) -> Go:
        return Go(use_routes=any(each.is_cut_off for each in self.ready.values()))

    def _shared_gpu(self) -> Fault | None:
        first_users: dict[tuple[str, str], Readiness] = {}
        for rank, entry in sorted(self.ready.items()):
            if not entry.gpu:
                continue
            here = self.present[rank]
            first = first_users.setdefault((here.machine or here.host, entry.gpu), entry)
            if first is not entry:
                return Fault(
                    "gpu",
                    f"Ranks {first.rank} and {rank} on {here.host} both use GPU {entry.gpu} (as "
                    f"{first.device} and {entry.device}), and {entry.backend} needs "
                    "one for each. Start fewer ranks on the node, or show each its own GPU.",
                )
        return None

    def _different_backends(self) -> Fault | None:
        uses = who_has((rank, entry.backend) for rank, entry in sorted(self.ready.items()))
        if len(uses) == 1:
            return None
        return Fault(
            "gpu",
            f"Backends differ: {listed(uses, '; ')}. Check that every rank sees a GPU, or pass "
            "all the same init(backend=...).",
        )

    def _different_settings(self) -> Fault | None:
        message = disagreement({rank: entry.settings for rank, entry in self.ready.items()})
        return Fault("agreement", message) if message else None

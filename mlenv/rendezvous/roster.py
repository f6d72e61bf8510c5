"""What the check-ins add up to: a fault, or each rank's place. Pure."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping

from mlenv.parsers import is_loopback
from mlenv.rendezvous.protocol import Admission, CheckIn, Fault, Readiness

_MOST_LISTED = 12


def _listed(items: list[str], separator: str = ", ") -> str:
    more = f" and {len(items) - _MOST_LISTED} more" if len(items) > _MOST_LISTED else ""
    return separator.join(items[:_MOST_LISTED]) + more


def name_ranks(ranks: Iterable[int]) -> str:
    """Return `rank 3` or `ranks 1, 3-7`."""
    spans: list[list[int]] = []
    for rank in sorted(set(ranks)):
        if spans and spans[-1][1] == rank - 1:
            spans[-1][1] = rank
        else:
            spans.append([rank, rank])
    texts = [str(first) if first == last else f"{first}-{last}" for first, last in spans]
    return ("rank " if len(texts) == 1 and "-" not in texts[0] else "ranks ") + _listed(texts)


def duplicate_rank(first: CheckIn, second: CheckIn) -> str:
    return (
        f"Rank {first.rank} is claimed twice: by {first.place} with {first.rank_origin}, and by "
        f"{second.place} with {second.rank_origin}. Give each process its own rank. Under a "
        "launcher, leave RANK unset: `export RANK=$SLURM_PROCID` in a batch script is 0 for all."
    )


class Roster:
    def __init__(self, leader: CheckIn, tasks_by_host: Mapping[str, int]) -> None:
        self.present: dict[int, CheckIn] = {}
        self.ready: dict[int, Readiness] = {}
        self._leader = leader
        self._tasks_by_host = tasks_by_host

    @property
    def size(self) -> int:
        return self._leader.world_size

    def add(self, arrival: CheckIn) -> Fault | None:
        if arrival.world_size != self.size:
            return Fault("roll call", self._sizes_differ(arrival))
        if arrival.rank in self.present:
            return Fault("roll call", duplicate_rank(self.present[arrival.rank], arrival))
        self.present[arrival.rank] = arrival
        return None

    def _sizes_differ(self, dissenter: CheckIn) -> str:
        agreeing = name_ranks([self._leader.rank, *self.present])
        return (
            f"World sizes differ: rank {dissenter.rank} on {dissenter.place} says "
            f"{dissenter.size_origin}, against {self._leader.size_origin} of {agreeing} (rank "
            f"{self._leader.rank} is on {self._leader.place}). Give every rank the same "
            "WORLD_SIZE or, if these are two jobs, each its own MASTER_PORT."
        )

    def missing(self) -> str:
        """Say who is awaited."""
        if len(self.present) == self.size:
            late = sorted(self.present.keys() - self.ready.keys())
            places = _listed([self.present[rank].place for rank in late])
            return f"{name_ranks(late)}, checked in from {places} but silent since"
        absent = name_ranks(rank for rank in range(self.size) if rank not in self.present)
        # Launchers and hosts may differ in whether they spell out the domain.
        arrived = Counter(entry.host.partition(".")[0] for entry in self.present.values())
        expected = {host.partition(".")[0]: tasks for host, tasks in self._tasks_by_host.items()}
        short = [host for host, tasks in expected.items() if arrived[host] < tasks]
        hosts = f" on {_listed(short)}" if short and arrived.keys() <= expected.keys() else ""
        return f"{absent}{hosts} ({len(self.present)} of {self.size} have checked in)"

    def admissions(self, nonce: str) -> dict[int, Admission]:
        nodes: dict[tuple[str, str, str], list[int]] = defaultdict(list)
        for rank, entry in sorted(self.present.items()):
            nodes[entry.host, entry.machine, entry.node].append(rank)
        addresses = {
            (entry.host, entry.machine): entry.address
            for entry in self.present.values()
            if not is_loopback(entry.address)
        }
        admissions = {}
        for node_rank, (node, ranks) in enumerate(nodes.items()):
            peer = next((address for host, address in addresses.items() if host != node[:2]), "")
            if not peer and len({key[:2] for key in nodes}) > 1:
                peer = addresses.get(node[:2], "")  # the only other host is the master's
            for local_rank, rank in enumerate(ranks):
                admissions[rank] = Admission(
                    nonce, local_rank, len(ranks), node_rank, len(nodes), peer
                )
        return admissions

    def add_ready(self, readiness: Readiness) -> Fault | None:
        if readiness.problem:
            who = f"Rank {readiness.rank} on {self.present[readiness.rank].place}"
            return Fault("gpu", f"{who} cannot start: {readiness.problem}")
        self.ready[readiness.rank] = readiness
        return self._device_fault() if len(self.ready) == self.size else None

    def _device_fault(self) -> Fault | None:
        by_backend: dict[str, list[int]] = defaultdict(list)
        users: dict[tuple[str, str], int] = {}
        for rank, entry in sorted(self.ready.items()):
            by_backend[entry.backend].append(rank)
            here = self.present[rank]
            other = users.setdefault((here.machine or here.host, entry.gpu), rank)
            if entry.gpu and other != rank:
                return Fault(
                    "gpu",
                    f"Ranks {other} and {rank} on {here.host} both use GPU {entry.gpu} (as "
                    f"{self.ready[other].device} and {entry.device}), and {entry.backend} needs "
                    "one for each. Start fewer ranks on the node, or show each its own GPU.",
                )
        if len(by_backend) == 1:
            return None
        uses = [f"{backend} on {name_ranks(ranks)}" for backend, ranks in by_backend.items()]
        return Fault(
            "gpu",
            f"Backends differ: {_listed(uses, '; ')}. Check that every rank sees a GPU, or pass "
            "all the same init(backend=...).",
        )

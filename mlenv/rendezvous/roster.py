"""What the check-ins add up to."""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping
from typing import TYPE_CHECKING

from mlenv.core import RELEASE
from mlenv.core.fields import is_loopback
from mlenv.core.wording import grouped, listed, name_ranks, who_has
from mlenv.rendezvous.protocol import Admission, CheckIn, Fault, Go, Readiness
from mlenv.rendezvous.settings import disagreement

if TYPE_CHECKING:
    pass


def duplicate_rank(first: CheckIn, second: CheckIn) -> str:
    return (
        f"Rank {first.rank} is claimed twice: by {first.place} with {first.rank_origin}, and by "
        f"{second.place} with {second.rank_origin}. Give each process its own rank. Under a "
        "launcher, leave RANK unset: `export RANK=$SLURM_PROCID` in a batch script is 0 for all."
    )


def another_release(who: str, release: str) -> str:
    return (
        f"{who} runs mlenv {release}, which cannot meet mlenv {RELEASE}. "
        "Install one release on all nodes."
    )


class Roster:
    """What the check-ins add up to. Pure."""

    def __init__(self, master: CheckIn, tasks_by_host: Mapping[str, int]) -> None:
        self.present: dict[int, CheckIn] = {}
        self.ready: dict[int, Readiness] = {}
        self._master = master
        self._tasks_by_host = tasks_by_host

    @property
    def size(self) -> int:
        return self._master.world_size

    def add(self, arrival: CheckIn) -> Fault | None:
        if arrival.release != RELEASE:
            who = f"Rank {arrival.rank} on {arrival.place}"
            return Fault("roll call", another_release(who, arrival.release))
        if arrival.world_size != self.size:
            return Fault("roll call", self._sizes_differ(arrival))
        if arrival.rank in self.present:
            return Fault("roll call", duplicate_rank(self.present[arrival.rank], arrival))
        self.present[arrival.rank] = arrival
        return None

    def _sizes_differ(self, dissenter: CheckIn) -> str:
        agreeing = name_ranks([self._master.rank, *self.present])
        return (
            f"World sizes differ: rank {dissenter.rank} on {dissenter.place} says "
            f"{dissenter.size_origin}, against {self._master.size_origin} of {agreeing} (rank "
            f"{self._master.rank} is on {self._master.place}). Give every rank the same "
            "WORLD_SIZE or, if these are two jobs, each its own MASTER_PORT."
        )

    def missing(self) -> str:
        """Say who is awaited."""
        if len(self.present) == self.size:
            late = sorted(self.present.keys() - self.ready.keys())
            places = listed([self.present[rank].place for rank in late])
            return f"{name_ranks(late)}, checked in from {places} but silent since"
        absent = name_ranks(rank for rank in range(self.size) if rank not in self.present)
        # Launchers and hosts may differ in whether they spell out the domain.
        arrived = Counter(entry.host.partition(".")[0] for entry in self.present.values())
        expected = {host.partition(".")[0]: tasks for host, tasks in self._tasks_by_host.items()}
        short = [host for host, tasks in expected.items() if arrived[host] < tasks]
        hosts = f" on {listed(short)}" if short and arrived.keys() <= expected.keys() else ""
        return f"{absent}{hosts} ({len(self.present)} of {self.size} have checked in)"

    def admissions(self, nonce: str) -> dict[int, Admission]:
        nodes = grouped(((e.host, e.machine, e.node), n) for n, e in sorted(self.present.items()))
        addresses = {
            (entry.host, entry.machine): entry.address
            for entry in self.present.values()
            if not is_loopback(entry.address)
        }
        is_on_several_hosts = len({node[:2] for node in nodes}) > 1
        # Each node's first rank tries the next node, so that a split network shows at some seam.
        firsts = [self.present[ranks[0]] for ranks in nodes.values()]
        admissions = {}
        for node_rank, (node, ranks) in enumerate(nodes.items()):
            peer = next((address for host, address in addresses.items() if host != node[:2]), "")
            if not peer and is_on_several_hosts:
                peer = addresses.get(node[:2], "")  # the only other host is the master's
            tried = firsts[(node_rank + 1) % len(firsts)]
            is_elsewhere = (tried.host, tried.machine) != node[:2]
            on_gpus: Counter[str] = Counter()
            for local_rank, rank in enumerate(ranks):
                gpus = self.present[rank].gpus
                admissions[rank] = Admission(
                    nonce,
                    local_rank,
                    len(ranks),
                    node_rank,
                    len(nodes),
                    peer,
                    trial_address=tried.trial_address if is_elsewhere and not local_rank else "",
                    trial_port=tried.trial_port,
                    place_on_gpus=on_gpus[gpus] if gpus else 0,
                    release=RELEASE,
                    master=self._master.rank,
                )
                on_gpus[gpus] += 1
        return admissions

    def add_ready(self, readiness: Readiness) -> Fault | None:
        if readiness.problem:
            who = f"Rank {readiness.rank} on {self.present[readiness.rank].place}"
            return Fault(readiness.check, f"{who} cannot start: {readiness.problem}")
        self.ready[readiness.rank] = readiness
        return self._device_fault() or self._settings_fault() if self.is_ready else None

    @property
    def is_ready(self) -> bool:
        return len(self.ready) == self.size

    def go(self) -> Go:
        return Go(use_routes=any(each.is_cut_off for each in self.ready.values()))

    def _settings_fault(self) -> Fault | None:
        message = disagreement({rank: entry.settings for rank, entry in self.ready.items()})
        return Fault("roll call", message) if message else None

    def _device_fault(self) -> Fault | None:
        users: dict[tuple[str, str], int] = {}
        for rank, entry in sorted(self.ready.items()):
            here = self.present[rank]
            other = users.setdefault((here.machine or here.host, entry.gpu), rank)
            if entry.gpu and other != rank:
                return Fault(
                    "gpu",
                    f"Ranks {other} and {rank} on {here.host} both use GPU {entry.gpu} (as "
                    f"{self.ready[other].device} and {entry.device}), and {entry.backend} needs "
                    "one for each. Start fewer ranks on the node, or show each its own GPU.",
                )
        uses = who_has((rank, entry.backend) for rank, entry in sorted(self.ready.items()))
        if len(uses) == 1:
            return None
        return Fault(
            "gpu",
            f"Backends differ: {listed(uses, '; ')}. Check that every rank sees a GPU, or pass "
            "all the same init(backend=...).",
        )


def another_job(launch_id: str, master: str) -> str:
    return f"another job ({launch_id + ', ' if launch_id else ''}its master is on {master})"

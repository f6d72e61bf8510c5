"""What the check-ins add up to: a fault, or each rank's place. Pure."""

from __future__ import annotations

import hashlib
import json
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping
from typing import NamedTuple

from mlenv.core import RELEASE
from mlenv.core.parsers import is_loopback
from mlenv.core.wording import listed, name_ranks
from mlenv.rendezvous.protocol import (
    FIRST_RELEASE,
    OLDEST_VERSION,
    VERSION,
    Admission,
    CheckIn,
    Fault,
    Go,
    Readiness,
)


def duplicate_rank(first: CheckIn, second: CheckIn) -> str:
    return (
        f"Rank {first.rank} is claimed twice: by {first.place} with {first.rank_origin}, and by "
        f"{second.place} with {second.rank_origin}. Give each process its own rank. Under a "
        "launcher, leave RANK unset: `export RANK=$SLURM_PROCID` in a batch script is 0 for all."
    )


def too_old(who: str) -> str:
    return (
        f"{who} runs {FIRST_RELEASE}, which cannot meet mlenv {RELEASE}. Install the same on all."
    )


class Roster:
    def __init__(self, master: CheckIn, tasks_by_host: Mapping[str, int]) -> None:
        self.present: dict[int, CheckIn] = {}
        self.ready: dict[int, Readiness] = {}
        self._master = master
        self._tasks_by_host = tasks_by_host

    @property
    def size(self) -> int:
        return self._master.world_size

    def add(self, arrival: CheckIn) -> Fault | None:
        if arrival.version < OLDEST_VERSION:
            return Fault("roll call", too_old(f"Rank {arrival.rank} on {arrival.place}"))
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
        nodes: dict[tuple[str, str, str], list[int]] = defaultdict(list)
        for rank, entry in sorted(self.present.items()):
            nodes[entry.host, entry.machine, entry.node].append(rank)
        addresses = {
            (entry.host, entry.machine): entry.address
            for entry in self.present.values()
            if not is_loopback(entry.address)
        }
        is_on_several_hosts = len({node[:2] for node in nodes}) > 1
        # Each node's first rank tries the next node, so that a split network shows at some seam.
        firsts = [self.present[ranks[0]] for ranks in nodes.values()]
        master, last = self._master, self.present[self.size - 1]
        is_one_version = all(entry.version == VERSION for entry in self.present.values())
        has_links = is_one_version and master.link_port > 0
        has_deputy = has_links and last.rank != master.rank
        admissions = {}
        for node_rank, (node, ranks) in enumerate(nodes.items()):
            peer = next((address for host, address in addresses.items() if host != node[:2]), "")
            if not peer and is_on_several_hosts:
                peer = addresses.get(node[:2], "")  # the only other host is the master's
            tried = firsts[(node_rank + 1) % len(firsts)]
            is_elsewhere = (tried.host, tried.machine) != node[:2]
            sees_master = master.rank == 0 and node[:2] == (master.host, master.machine)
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
                    is_one_version=is_one_version,
                    master=master.rank,
                    masters_pid=master.pid if sees_master else 0,
                    masters_link_port=master.link_port if has_links else 0,
                    deputys_address="" if is_loopback(last.address) else last.address,
                    deputys_link_port=last.link_port if has_deputy else 0,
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
        ready = self.ready.values()
        return Go(
            use_routes=any(each.is_cut_off for each in ready),
            plain_backend=any(each.needs_plain_backend for each in ready),
            are_linked=all(each.is_linked for each in ready),
            has_deputy=all(each.is_linked_to_deputy for each in ready),
        )

    def _settings_fault(self) -> Fault | None:
        message = disagreement({rank: entry.settings for rank, entry in self.ready.items()})
        return Fault("roll call", message) if message else None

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
            f"Backends differ: {listed(uses, '; ')}. Check that every rank sees a GPU, or pass "
            "all the same init(backend=...).",
        )


_LONGEST_SHOWN = 80
_MOST_LISTED = 4  # of settings, and of values for each


class Setting(NamedTuple):
    name: str
    digest: str  # of what is compared
    shown: str
    source: str

    @classmethod
    def of(cls, name: str, compared: str, text: str, source: str) -> Setting:
        digest = hashlib.sha256(compared.encode(errors="backslashreplace")).hexdigest()[:16]
        shown = text if len(text) <= _LONGEST_SHOWN else f"{text[:_LONGEST_SHOWN]}..."
        return cls(name, digest, shown, source)


def encode(settings: Iterable[Setting]) -> str:
    return json.dumps(list(settings), separators=(",", ":"))


def _decode(text: str) -> list[Setting]:
    try:
        return [Setting(*map(str, entry)) for entry in json.loads(text)]
    except (ValueError, TypeError, RecursionError):
        return []


def disagreement(texts_by_rank: Mapping[int, str]) -> str | None:
    """Compare each setting among the ranks that have it."""
    ranks_by_text: dict[str, list[int]] = defaultdict(list)
    for rank, text in sorted(texts_by_rank.items()):
        ranks_by_text[text].append(rank)
    by_name: dict[str, dict[Setting, list[int]]] = defaultdict(lambda: defaultdict(list))
    for text, ranks in ranks_by_text.items():
        for setting in _decode(text):
            by_name[setting.name][setting] += ranks
    differences = [
        f"{name} differs: {_describe(variants)}."
        for name, variants in by_name.items()
        if len({setting.digest for setting in variants}) > 1
    ]
    if not differences:
        return None
    return f"{listed(differences, ' ', _MOST_LISTED)} Give every rank the same."


def _describe(variants: Mapping[Setting, list[int]]) -> str:
    # One of each value first, so that a cut list still shows a difference.
    firsts = {setting.digest: setting for setting in reversed(list(variants))}
    parts = [
        f"{each.shown}{each.source and f' (from {each.source})'} on {name_ranks(variants[each])}"
        for each in sorted(variants, key=lambda setting: firsts[setting.digest] is not setting)
    ]
    return listed(parts, "; ", 2 * _MOST_LISTED)

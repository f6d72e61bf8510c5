"""What the nodes write into their log. Nodes and attempts are named by their ids."""

from __future__ import annotations

import dataclasses
import json
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, get_args

from mlenv.core import wire
from mlenv.core.wording import listed
from mlenv.job.status import Status
from mlenv.job.whereabouts import Note
from mlenv.launch.attempts import (
    NodeReport,
)
from mlenv.launch.processes.failure import Failure, Reason


@dataclass(frozen=True)
class NodeProfile:
    """What a node tells the others of itself."""

    id: str  # random, and new for each start of `mlenv run`
    host: str
    ranks: int
    number: int | None  # None if c10d is to choose
    serves_store: bool

    address: str  # its own, on the route to the store
    master_addr: str  # should it be node 0; empty if that is the store's machine
    probe_address: str  # see `heartbeats.is_dead()`
    probe_port: int
    trial_address: str  # see `InterfaceTrial`
    trial_port: int

    # From its flags.
    min_nodes: int
    max_nodes: int
    max_restarts: int
    can_be_replaced: bool
    given_id: str  # --rdzv-id
    run_id: str  # the same, or else one that it has made up

    # By these, `one_job.py` tells whether the nodes belong together.
    is_count_given: bool  # by --nnodes
    command_digest: str
    script: str
    script_digest: str

    @property
    def name(self) -> str:
        return self.host if self.number is None else f"{self.host} (node {self.number})"


@dataclass(frozen=True)
class Joined:
    """A node has reached the store, for the first time or after it was taken for lost."""

    profile: NodeProfile


@dataclass(frozen=True)
class Admitted:
    """A node that came after the first meeting belongs to this job."""

    node: str


@dataclass(frozen=True)
class Refused:
    """These nodes do not belong to this job."""

    nodes: list[str]
    why: str


@dataclass(frozen=True)
class Proposed:
    """These nodes are to run an attempt, in this order."""

    members: list[str]


@dataclass(frozen=True)
class Confirmed:
    """A member is ready to start its ranks, and so was still alive after the proposal."""

    node: str
    attempt: int
    time: float  # by its own clock
    master_port: int  # from node 0
    is_cut_off: bool  # see `InterfaceTrial`


@dataclass(frozen=True)
class Failing:
    """A rank has failed, and its node is ending the others."""

    node: str
    attempt: int


@dataclass(frozen=True)
class Asked:
    """A node wants to know where all ranks are. Of several with one number, the first counts."""

    node: str
    attempt: int
    number: int
    is_for_report: bool


@dataclass(frozen=True)
class Answered:
    node: str
    attempt: int
    number: int
    statuses: list[Status]


@dataclass(frozen=True)
class Stalled:
    """A wait outside a group is past the stall limit, and every node kills its ranks."""

    node: str
    attempt: int
    stall: Failure


@dataclass(frozen=True)
class Ended:
    """All ranks of a node have ended."""

    node: str
    attempt: int
    report: NodeReport


@dataclass(frozen=True)
class Signalled:
    """A node will leave once its ranks have ended."""

    node: str
    signal: int


@dataclass(frozen=True)
class Left:
    """A node's `mlenv run` ends."""

    node: str
    why: str  # the error that ends it, if any


@dataclass(frozen=True)
class Lost:
    """Another node has given this one up, since its heartbeats have stopped."""

    node: str
    is_dead: bool = False  # otherwise it is only silent, and its ranks may yet end well
    silent_since: float = 0.0  # a Unix time, where that is known and its ranks ran


@dataclass(frozen=True)
class Closed:
    """No further attempt may begin."""

    why: str


OfRunningRanks = Failing | Asked | Answered | Stalled | Ended
JobEvent = (
    Joined
    | Admitted
    | Refused
    | Proposed
    | Confirmed
    | Failing
    | Asked
    | Answered
    | Stalled
    | Ended
    | Signalled
    | Left
    | Lost
    | Closed
)
_TYPES = {kind.__name__: kind for kind in (*get_args(JobEvent), NodeProfile, NodeReport, Failure)}


def describe(event: JobEvent, names: Mapping[str, str]) -> str:
    """Return words for the debug log. They leave out all free text, which may hold a secret."""

    def name(node: str) -> str:
        return names.get(node, "a node that has gone")

    match event:
        case Joined(profile):
            return f"{profile.name} has joined"
        case Admitted(node):
            return f"{name(node)} is admitted"
        case Refused(nodes):
            return f"refused: {listed([name(node) for node in nodes])}"
        case Proposed(members):
            return f"an attempt is proposed, on {listed([name(node) for node in members])}"
        case Confirmed(node):
            return f"{name(node)} has confirmed"
        case Failing(node):
            return f"a rank of {name(node)} has failed"
        case Asked(node):
            return f"{name(node)} asks where the ranks are"
        case Answered(node):
            return f"{name(node)} has answered"
        case Stalled(node):
            return f"a rank of {name(node)} has waited past the stall limit"
        case Ended(node, _, report):
            reason = report.cause.reason.name if report.cause else "no failure"
            return f"the ranks of {name(node)} have ended: {reason}"
        case Signalled(node, number):
            return f"{name(node)} has got signal {number}"
        case Left(node):
            return f"{name(node)} has left"
        case Lost(node, is_dead):
            return f"{name(node)} is {'dead' if is_dead else 'silent'}, and so lost"
        case Closed():
            return "the job is closed"


def encode(event: JobEvent) -> str:
    """Return JSON. Anyone can write to the store, so a pickle would let anyone run code here."""
    return json.dumps(event, default=_to_json)


def decode(text: bytes) -> JobEvent:
    event: JobEvent = json.loads(text, object_hook=_from_json)
    return event


def _to_json(item: Any) -> dict[str, object]:
    if isinstance(item, wire.Message):
        return {"message": wire.encode(item)}
    fields = {field.name: getattr(item, field.name) for field in dataclasses.fields(item)}
    if isinstance(item, Failure):
        del fields["exception"]  # a pickle, which no script's rank leaves
    return {"type": type(item).__name__, **fields}


def _from_json(fields: dict[str, Any]) -> object:
    if "message" in fields:
        return wire.decode(fields["message"].encode(), Status, Note)
    kind = _TYPES[fields.pop("type")]
    if kind is Failure:
        fields["reason"] = Reason(fields["reason"])
    return kind(**fields)

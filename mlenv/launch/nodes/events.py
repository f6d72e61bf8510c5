"""What the nodes write into their log. A node is named by its token, and an attempt by its id."""

from __future__ import annotations

import dataclasses
import json
from dataclasses import dataclass
from typing import Any, get_args

from mlenv.launch.attempts import Cause, NodeReport, Reason


@dataclass(frozen=True)
class NodeProfile:
    """What a node tells the others of itself."""

    token: str
    host: str
    ranks: int
    number: int | None
    serves_store: bool

    address: str  # its own, on the route to the store
    master_addr: str  # should it be node 0; empty if that is the store's machine
    probe_address: str  # see `heartbeats.is_dead()`
    probe_port: int
    trial_address: str  # see `InterfaceTrial`
    trial_port: int

    min_nodes: int
    max_nodes: int
    max_restarts: int
    can_be_replaced: bool
    given_id: str
    run_id: str

    is_count_given: bool  # by --nnodes
    command_digest: str
    script: str
    script_digest: str


@dataclass(frozen=True)
class Joined:
    profile: NodeProfile


@dataclass(frozen=True)
class Admitted:
    """A node that came after the first meeting belongs to this job."""

    node: str


@dataclass(frozen=True)
class Refused:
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
    master_port: int  # from node 0
    is_cut_off: bool  # see `InterfaceTrial`


@dataclass(frozen=True)
class Failing:
    """A rank has failed, and its node is ending the others."""

    node: str
    attempt: int


@dataclass(frozen=True)
class Ended:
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
    node: str
    why: str


@dataclass(frozen=True)
class Lost:
    node: str
    is_dead: bool = False  # otherwise it is only silent, and its ranks may yet end well


@dataclass(frozen=True)
class Closed:
    """No further attempt may begin."""

    why: str


JobEvent = (
    Joined
    | Admitted
    | Refused
    | Proposed
    | Confirmed
    | Failing
    | Ended
    | Signalled
    | Left
    | Lost
    | Closed
)
_TYPES = {kind.__name__: kind for kind in (*get_args(JobEvent), NodeProfile, NodeReport, Cause)}


def encode(event: JobEvent) -> str:
    """Return JSON. Anyone can write to the store, so a pickle would let anyone run code here."""
    return json.dumps(event, default=_to_json)


def decode(text: bytes) -> JobEvent:
    event: JobEvent = json.loads(text, object_hook=_from_json)
    return event


def _to_json(item: Any) -> dict[str, object]:
    fields = {field.name: getattr(item, field.name) for field in dataclasses.fields(item)}
    return {"type": type(item).__name__, **fields}


def _from_json(fields: dict[str, Any]) -> object:
    kind = _TYPES[fields.pop("type")]
    if kind is Cause:
        fields["reason"] = Reason(fields["reason"])
    return kind(**fields)

"""The roll call's messages, its keys in the store, and a rank's side of the exchange.

Whoever can reach the port can write to the store, so everything read from it is checked JSON.
"""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import TYPE_CHECKING, TypeVar

from mlenv.core.wire import UNCUT, Message, decode, encode

if TYPE_CHECKING:
    from torch.distributed import Store

# Ranks of different releases refuse each other by name. For that they must get as far as the
# admission, so these keys stay, and `CheckIn` and `Admission` gain only fields with a default.
UNNAMED_RELEASE = "0.3.1 or earlier"
_ROOT = "mlenv/1"
NOTICE = f"{_ROOT}/notice"
FIRST_TICKET = f"{_ROOT}/first-seat"


_Message = TypeVar("_Message", bound=Message)


@dataclass(frozen=True)
class LaunchIdentity(Message):
    launch_id: str
    is_whole_launch: bool  # the launch has as many ranks as the world, so no other takes part

    def excludes(self, other: LaunchIdentity) -> bool:
        return self.launch_id != other.launch_id and (self.is_whole_launch or other.is_whole_launch)


@dataclass(frozen=True)
class CheckIn(LaunchIdentity):
    rank: int
    world_size: int
    host: str
    pid: int
    machine: str  # tells apart those that share a host name, as cloned images do
    node: str  # the launcher's node rank, if it gave one
    address: str  # with which it reached the master
    rank_origin: str
    size_origin: str
    torch_version: str
    milliseconds_left: int
    release: str = UNNAMED_RELEASE
    version: int = 4  # an earlier master takes a rank without this for one of 0.1.0
    milliseconds_a_step: int = 0  # its rendezvous timeout
    # Where gloo would listen, with a port that is open for a trial. Empty if it will not.
    trial_address: str = ""
    trial_port: int = 0
    gpus: str = ""  # the same for ranks that are bound to the same GPUs
    last_round: str = ""  # its last at this endpoint, if that round's master still lives

    @property
    def place(self) -> str:
        return f"{self.host} (pid {self.pid})"


@dataclass(frozen=True)
class Notice(LaunchIdentity):
    """Whose roll call this is, and how it stands."""

    master: str
    is_open: bool
    status: str


@dataclass(frozen=True)
class Admission(Message):
    round: str  # a nonce: the prefix of all later keys, torch's included
    local_rank: int
    local_world_size: int
    node_rank: int
    num_nodes: int
    peer: str  # the address of a rank on another host; empty if there is only one host
    trial_address: str  # of another host, which this rank should try to reach
    trial_port: int
    place_on_gpus: int  # among the node's ranks with the same `gpus`
    release: str = UNNAMED_RELEASE  # the master's
    master: int = 0  # its rank


@dataclass(frozen=True)
class Readiness(Message):
    rank: int
    backend: str
    device: str
    gpu: str
    problem: str
    check: str = "gpu"  # the one that `problem` fails
    settings: str = field(default="", metadata=UNCUT)  # see `settings.Setting`
    is_cut_off: bool = False  # its trial failed


@dataclass(frozen=True)
class Fault(Message):
    check: str
    message: str
    is_consequence: bool = False  # it only follows from the master's end


@dataclass(frozen=True)
class Again(Message):
    """The ticket was taken before this roll call began, perhaps by a process that is dead."""


@dataclass(frozen=True)
class Go(Message):
    """Every rank is ready."""

    use_routes: bool = False  # some hosts cannot reach each other by their names' addresses


class Queue:
    """Numbered tickets: a counter, and for each number a key to write to and one to wait on."""

    def __init__(self, prefix: str = _ROOT) -> None:
        self.counter = f"{prefix}/seats"
        self._prefix = prefix

    def message(self, ticket: int) -> str:
        return f"{self._prefix}/in/{ticket}"

    def answer(self, ticket: int) -> str:
        return f"{self._prefix}/out/{ticket}"

    def post(self, store: Store, message: Message) -> int:
        ticket = store.add(self.counter, 1)
        store.set(self.message(ticket), encode(message))
        return ticket


CHECK_INS = Queue()


def round_prefix(nonce: str) -> str:
    return f"{_ROOT}/{nonce}"


def verdict_key(nonce: str) -> str:
    return f"{round_prefix(nonce)}/verdict"


def holder_key(rank: int) -> str:
    return f"{_ROOT}/rank/{rank}"


HEARD = f"{_ROOT}/heard"  # counts the ranks that have read a fault


def peek(store: Store, key: str, kind: type[_Message]) -> _Message | None:
    return decode(store.get(key), kind) if store.check([key]) else None

"""The roll call's messages, and its keys in the store.

    each rank                          the master's collector
    CheckIn                 ------>    waits for every rank
                            <------    Admission, with the rank's local numbers and a nonce
    (selects its device)
    Readiness               ------>    waits for every rank, and compares them
                            <------    Go

In place of either answer may come a `Fault`, which every rank then raises. The store can outlive a
roll call, as torchrun's does. So all keys after the admission, torch's too, begin with the nonce.
"""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import TYPE_CHECKING, TypeVar

from mlenv.core.wire import UNCUT, Message, decode
from mlenv.rendezvous.store_queue import StoreQueue

if TYPE_CHECKING:
    from torch.distributed import Store

_Message = TypeVar("_Message", bound=Message)


@dataclass(frozen=True, kw_only=True)
class LaunchIdentity(Message):
    """Which start of a launcher, such as one `srun`, a process belongs to."""

    launch_id: str  # empty if no launcher tells
    is_whole_launch: bool  # the launch has as many ranks as the world, so no other takes part

    def excludes(self, other: LaunchIdentity) -> bool:
        """Tell whether the two are certain to be of different jobs."""
        return self.launch_id != other.launch_id and (self.is_whole_launch or other.is_whole_launch)


@dataclass(frozen=True, kw_only=True)
class CheckIn(LaunchIdentity):
    """Who a rank is."""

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
    milliseconds_left: int  # until its deadline
    release: str
    timeout: float  # its seconds for each step of the roll call
    # Where gloo would listen, with a port that is open for a trial. Empty if it will not.
    trial_address: str
    trial_port: int
    gpus: str  # the same for ranks that are bound to the same GPUs
    last_nonce: str  # of its last roll call at this endpoint, if that one's master still lives

    @property
    def place(self) -> str:
        return f"{self.host} (pid {self.pid})"


@dataclass(frozen=True, kw_only=True)
class Notice(LaunchIdentity):
    """Whose roll call this is, and how it stands. The master keeps it up to date."""

    master: str  # its place
    is_open: bool
    status: str  # who is awaited


@dataclass(frozen=True)
class Again(Message):
    """Check in anew. The check-in came before this roll call began, perhaps from a dead process."""


@dataclass(frozen=True)
class Admission(Message):
    """Every rank has checked in, and this is one's place among them."""

    nonce: str
    local_rank: int
    local_world_size: int
    node_rank: int
    num_nodes: int
    master: int  # its rank
    peer: str  # the address of a rank on another host; empty if there is only one host
    trial_address: str  # of another host, if this rank should try to reach one
    trial_port: int
    place_on_gpus: int  # among the node's ranks with the same `gpus`


@dataclass(frozen=True)
class Readiness(Message):
    """What an admitted rank will use."""

    rank: int
    backend: str
    device: str
    gpu: str  # its identity, if no other rank may have it
    settings: str = field(default="", metadata=UNCUT)  # see `settings.Setting`
    is_cut_off: bool = False  # its trial of another host has failed


@dataclass(frozen=True)
class Withdrawal(Message):
    """Why an admitted rank cannot go on. It comes in place of its `Readiness`."""

    rank: int
    check: str
    problem: str


@dataclass(frozen=True)
class Go(Message):
    """Every rank is ready."""

    use_routes: bool  # some hosts cannot reach each other by their names' addresses


@dataclass(frozen=True)
class Fault(Message):
    """Why the ranks cannot meet."""

    check: str  # the one of `mlenv doctor` that it fails
    message: str
    is_consequence: bool = False  # it only follows from the master's end


# These keys never change either.
_ROOT = "mlenv/1"
CHECK_INS = StoreQueue(_ROOT)
NOTICE = f"{_ROOT}/notice"
HEARD = f"{_ROOT}/heard"  # counts the ranks that have read a fault

# How many check-ins there were when the latest roll call began.
EARLIER_CHECK_INS = f"{_ROOT}/earlier"


def holder_key(rank: int) -> str:
    """Return the key of the `CheckIn` that was last admitted as this rank."""
    return f"{_ROOT}/rank/{rank}"


def confirmations(nonce: str) -> StoreQueue:
    """Return the queue for each rank's `Readiness` or `Withdrawal`."""
    return StoreQueue(f"{_ROOT}/{nonce}")


def verdict_key(nonce: str) -> str:
    """Return the key of the one `Go` or `Fault` that answers all confirmations."""
    return f"{_ROOT}/{nonce}/verdict"


def torchs_prefix(nonce: str) -> str:
    return f"{_ROOT}/{nonce}/torch"


def peek(store: Store, key: str, kind: type[_Message]) -> _Message | None:
    """Return the message at `key`, without waiting for one."""
    return decode(store.get(key), kind) if store.check([key]) else None

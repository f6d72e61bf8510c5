"""What all ranks call together: barriers, and values for metrics and control."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import TYPE_CHECKING, Literal, cast

from mlenv.core.fields import T
from mlenv.core.wording import name_ranks
from mlenv.errors import NotSetError
from mlenv.registry.getters import get_local_rank_optional, get_rank, is_master
from mlenv.runtime import dist, dtensors, reduction
from mlenv.runtime.pickling import Parcel, check_pickled, unpack
from mlenv.runtime.session import has_peers, open_session
from mlenv.runtime.transport import Peers

if TYPE_CHECKING:
    from torch.distributed import ProcessGroup
    from torch.distributed.device_mesh import DeviceMesh

    from mlenv.runtime.messages import Awaited


def barrier(*, group: ProcessGroup | DeviceMesh | None = None) -> None:
    """Wait for every rank of the group. Does nothing in a world of one."""
    peers = Peers("barrier()", group)
    if peers.size > 1:
        # Without an index NCCL takes the calling thread's current GPU, which in a new thread is 0.
        index = peers.device().index
        dist.barrier(peers.group, device_ids=None if index is None else [index])


def all_reduce(
    value: T,
    op: Literal["sum", "mean", "min", "max"] = "sum",
    *,
    group: ProcessGroup | DeviceMesh | None = None,
) -> T:
    """Combine every rank's number, tensor, or dicts, lists and tuples of them into a new one."""
    return cast(T, reduction.reduce(value, op, Peers("all_reduce()", group)))


def all_gather(obj: T, *, group: ProcessGroup | DeviceMesh | None = None) -> list[T]:
    """Return every rank's object, in rank order."""
    peers = Peers("all_gather()", group)
    if _is_alone_without_dtensors(obj, peers):
        return [obj]
    parcel = Parcel(obj)
    everyones = peers.gather(parcel.to_bytes(dtensors.full_values(parcel.dtensors, peers)))
    check_pickled(everyones, peers)
    own = None if parcel.dtensors else get_rank()
    return [obj if rank == own else cast(T, unpack(data)) for rank, data in everyones.items()]


def broadcast(obj: T, src: int = 0, *, group: ProcessGroup | DeviceMesh | None = None) -> T:
    """Return the object of global rank `src`."""
    peers = Peers("broadcast()", group)
    ranks = peers.ranks()
    if src not in ranks or isinstance(src, bool):
        raise peers.error(
            f"src={src!r} names no rank of the group, which has {name_ranks(ranks)}. "
            "Pass a global rank"
        )
    if _is_alone_without_dtensors(obj, peers):
        return obj
    src = int(src)
    parcel = Parcel(obj) if src == get_rank() else None
    is_ready = parcel is not None and not parcel.dtensors
    data = parcel.to_bytes({}) if parcel and is_ready else b""
    is_unanimous, size = peers.tally(str(src), len(data))
    if not is_unanimous:
        raise peers.error(f"src is {src} on rank {get_rank()}, but not on all. Pass the same rank")
    if size == 0:  # the source holds DTensors, of which the other ranks have parts
        own = (parcel or Parcel(obj)).dtensors
        parts = [each for each in own if parcel or dtensors.is_in_mesh(each.tensor)]
        full_values = dtensors.full_values(parts, peers)
        data = parcel.to_bytes(full_values) if parcel else b""
        size = peers.tally("", len(data)).total
    data = peers.broadcast(data, size, src)
    check_pickled({src: data}, peers)
    return obj if is_ready else cast(T, unpack(data))


def _is_alone_without_dtensors(obj: object, peers: Peers) -> bool:
    """A group of one may still hold a part of a DTensor, whose mesh is another group."""
    return peers.size == 1 and not (dtensors.are_in_use() and Parcel(obj).dtensors)


def wait_long(call: str, awaited: Awaited) -> bool:
    """Wait outside torch, if there are links. Tell if some left, and none failed."""
    session = open_session()
    if monitor := session and session.linked_monitor:
        return monitor.waiter.wait(call, awaited, min(monitor.watch.times))
    return False


@contextlib.contextmanager
def master_first(local: bool = False) -> Iterator[None]:
    """Run the block on rank 0, or with `local=True` on each local rank 0, before the others."""
    if not has_peers("master_first()"):
        yield
        return
    if local and get_local_rank_optional() is None:
        raise NotSetError("master_first(local=True) needs the local rank. Set LOCAL_RANK.")

    def meet() -> None:
        wait_long("master_first()", "local masters" if local else "rank 0")
        barrier()  # which fails if that wait has ended because a rank has gone

    is_first = get_local_rank_optional() == 0 if local else is_master()
    if not is_first:
        meet()
    yield
    if is_first:  # but not after an exception: the others must not go on with half of the work
        meet()

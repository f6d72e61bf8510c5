"""What all ranks call together: barriers, and values for metrics and control."""

from __future__ import annotations

import contextlib
import operator
from collections.abc import Iterator
from typing import TYPE_CHECKING, Literal, cast

from mlenv.core.fields import T
from mlenv.core.wording import listed, name_ranks, who_has
from mlenv.errors import NotSetError
from mlenv.registry.getters import get_local_rank_optional, get_rank, is_local_master, is_master
from mlenv.runtime import dist
from mlenv.runtime.session import has_peers
from mlenv.values import dtensors, reduction
from mlenv.values.eager import eager
from mlenv.values.pickling import PickledObject, unpickle_all
from mlenv.values.transport import Peers

if TYPE_CHECKING:
    from torch.distributed import ProcessGroup
    from torch.distributed.device_mesh import DeviceMesh


@eager
def barrier(*, group: ProcessGroup | DeviceMesh | None = None) -> None:
    """Wait for every rank of the group. In a world of one, do nothing.

    Args:
        group: A process group or a one-dimensional mesh. By default, all ranks.

    Raises:
        ConfigError: This rank is not in `group`, or the mesh has several dimensions.
        NotSetError: There are several ranks, and no process group yet.

    Example:
        if env.is_master():
            torch.save(model.state_dict(), path)
        env.barrier()
    """
    peers = Peers("barrier()", group)
    if peers.size > 1:
        # Without an index NCCL takes the calling thread's current GPU, which in a new thread is 0.
        index = peers.device().index
        dist.barrier(peers.group, device_ids=None if index is None else [index])


@eager
def all_reduce(
    value: T,
    op: Literal["sum", "mean", "min", "max"] = "sum",
    *,
    group: ProcessGroup | DeviceMesh | None = None,
) -> T:
    """Combine every rank's value into a new one of the same form.

    Args:
        value: A number, a tensor, or dicts, lists and tuples of them.
        op: How the ranks' numbers are combined.
        group: A process group or a one-dimensional mesh. By default, all ranks.

    Returns:
        The same on every rank. A tensor comes back detached, on the device where it was.

    Raises:
        NotSetError: There are several ranks, and no process group yet.
        ConfigError: On every rank, if keys, shapes or `op` differ, or a leaf is no real number.

    Example:
        metrics = env.all_reduce({"loss": loss, "tokens": 4096}, "mean")
    """
    return cast(T, reduction.reduce(value, op, Peers("all_reduce()", group)))


@eager
def all_gather(obj: T, *, group: ProcessGroup | DeviceMesh | None = None) -> list[T]:
    """Return a copy of every rank's object, in rank order.

    Args:
        obj: Anything that can be pickled. A DTensor in it stands for its full value.
        group: A process group or a one-dimensional mesh. By default, all ranks.

    Raises:
        NotSetError: There are several ranks, and no process group yet.
        ConfigError: On every rank, if one cannot pickle or unpickle an object.

    Example:
        hosts = env.all_gather(socket.gethostname())
    """
    peers = Peers("all_gather()", group)
    pickled = PickledObject(obj)
    full_values = dtensors.full_values(pickled.dtensors, peers)
    everyones = peers.gather(pickled.payload(full_values))
    return cast(list[T], list(unpickle_all(everyones, peers).values()))


@eager
def broadcast(obj: T, src: int = 0, *, group: ProcessGroup | DeviceMesh | None = None) -> T:
    """Return a copy of one rank's object.

    Args:
        obj: On rank `src`, anything that can be pickled. The others pass anything, unless they
            hold parts of its DTensors.
        src: A global rank, the same on all.
        group: A process group or a one-dimensional mesh. By default, all ranks.

    Raises:
        NotSetError: There are several ranks, and no process group yet.
        ConfigError: On every rank, if `src` is wrong on one, or one cannot pickle or unpickle
            the object.

    Example:
        seed = env.broadcast(torch.seed())
    """
    peers = Peers("broadcast()", group)
    source = _as_rank(src, peers)
    pickled = PickledObject(obj) if source == get_rank() else None
    own_dtensors = pickled.dtensors if pickled else []

    # A rank with a wrong `src` takes part too, or the others would pair with its next call.
    shown = repr(src if source is None else source)
    is_unanimous, dtensor_count = peers.tally(shown, len(own_dtensors))
    if not is_unanimous:
        sources = listed(who_has(peers.gather(shown).items()), " but ", 4)
        raise peers.error(f"src is {sources}. Pass the same global rank on all")
    if source is None:
        raise peers.error(
            f"src={shown} names no rank of the group, which has {name_ranks(peers.ranks())}. "
            "Pass a global rank"
        )

    if dtensor_count and not pickled:  # the source needs this rank's parts of them
        parts = PickledObject(obj).dtensors
        own_dtensors = [each for each in parts if dtensors.is_in_mesh(each.tensor)]
    full_values = dtensors.full_values(own_dtensors, peers) if dtensor_count else {}
    payload = peers.broadcast(pickled.payload(full_values) if pickled else None, source)
    return cast(T, unpickle_all({source: payload}, peers)[source])


def _as_rank(src: int, peers: Peers) -> int | None:
    """Return `src` as a plain int, or None if it is no rank of the group."""
    try:
        rank = operator.index(src)
    except Exception:  # a tensor has its own ways to refuse
        return None
    return rank if rank in peers.ranks() and not isinstance(src, bool) else None


@contextlib.contextmanager
def master_first(local: bool = False) -> Iterator[None]:
    """Run a `with` block on rank 0 first, and on the other ranks once that has finished.

    Every rank must enter it. In a watched job, the wait for a living rank 0 is no stall.

    Args:
        local: Let each node's local rank 0 go first, as for a download to the node's own disk.

    Raises:
        NotSetError: There are several ranks and no process group yet, or with `local`, nothing
            supplies the local rank.

    Example:
        with env.master_first():
            dataset = load_dataset(name)  # rank 0 fills the cache, and the others read it
    """
    if not has_peers("master_first()"):
        yield
        return
    if local and get_local_rank_optional() is None:
        raise NotSetError("master_first(local=True) needs the local rank. Set LOCAL_RANK.")

    from mlenv.job.messages import Awaited
    from mlenv.job.running import long_wait

    def meet() -> None:
        with long_wait("master_first()", Awaited.LOCAL_MASTERS if local else Awaited.MASTER):
            barrier()  # which fails if that wait has ended because a rank has gone

    is_first = is_local_master() if local else is_master()
    if not is_first:
        meet()
    yield
    if is_first:  # but not after an exception: the others must not go on with half of the work
        meet()

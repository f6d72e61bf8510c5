"""Values across ranks: for metrics and control, not gradients."""

from __future__ import annotations

import io
import pickle
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, Literal, TypeVar, cast

from mlenv.core.wording import name_ranks
from mlenv.errors import ConfigError, call_site
from mlenv.registry.getters import get_rank
from mlenv.runtime import device, reduction, transport
from mlenv.runtime.helpers import get_device, has_peers

if TYPE_CHECKING:
    from torch.distributed import ProcessGroup

T = TypeVar("T")


def all_reduce(
    value: T, op: Literal["sum", "mean", "min", "max"] = "sum", *, group: ProcessGroup | None = None
) -> T:
    """Combine every rank's number, tensor, or dicts, lists and tuples of them into a new one."""
    ranks = _ranks("all_reduce()", group)
    mine, tensors = reduction.describe(value, op)
    everyones = [mine]
    if len(ranks) > 1:
        everyones = list(map(pickle.loads, transport.gather_bytes(pickle.dumps(mine), group)))
    if problem := reduction.mismatch(dict(zip(ranks, everyones, strict=True))):
        raise ConfigError(f"all_reduce() at {call_site()}: {problem}.")
    return cast(T, reduction.reduce(value, tensors, everyones, group))


def all_gather(obj: T, *, group: ProcessGroup | None = None) -> list[T]:
    """Return every rank's object, in rank order."""
    ranks = _ranks("all_gather()", group)
    if len(ranks) == 1:
        return [obj]
    packed = dict(zip(ranks, transport.gather_bytes(_pack(obj), group), strict=True))
    _check_packed("all_gather()", packed)
    return [obj if rank == get_rank() else _unpack(data) for rank, data in packed.items()]


def broadcast(obj: T, src: int = 0, *, group: ProcessGroup | None = None) -> T:
    """Return the object of global rank `src`."""
    ranks = _ranks("broadcast()", group)
    if src not in ranks or isinstance(src, bool):
        raise ConfigError(
            f"broadcast(src={src!r}) at {call_site()} names no rank of the group, which has "
            f"{name_ranks(ranks)}. Pass a global rank."
        )
    if len(ranks) == 1:
        return obj
    is_source = src == get_rank()
    data = transport.broadcast_bytes(_pack(obj) if is_source else None, src, group)
    _check_packed("broadcast()", {src: data})
    return obj if is_source else cast(T, _unpack(data))


def barrier() -> None:
    """Wait for every rank. Does nothing in a world of one."""
    if has_peers("barrier()"):
        import torch.distributed as dist

        where, backends = device.of_existing_group()
        if "cpu" in backends or where.index is None:
            dist.barrier()
        else:
            dist.barrier(device_ids=[where.index])


def any_rank(flag: bool) -> bool:
    import torch
    import torch.distributed as dist

    total = torch.tensor([int(flag)], device=transport.device_for(None))
    dist.all_reduce(total)
    return bool(total.item())


def _ranks(call: str, group: ProcessGroup | None) -> Sequence[int]:
    if not has_peers(call):
        return [0]
    import torch.distributed as dist

    if group is None:
        return range(dist.get_world_size())
    if not isinstance(group, dist.ProcessGroup):
        raise ConfigError(
            f"{call} at {call_site()} got group={group!r}, which is no group that rank "
            f"{get_rank()} is in. Call it only on the group's ranks."
        )
    return dist.get_process_group_ranks(group)


_UNPICKLABLE = b"!"  # in place of an object, so that the other ranks do not wait for it


def _pack(obj: object) -> bytes:
    import torch

    buffer = io.BytesIO()
    try:
        torch.save(obj, buffer)
    except Exception as error:
        return _UNPICKLABLE + repr(error).encode(errors="replace")
    return buffer.getvalue()


def _check_packed(call: str, packed: dict[int, bytes]) -> None:
    for rank, data in packed.items():
        if data.startswith(_UNPICKLABLE):
            raise ConfigError(
                f"{call} at {call_site()}: rank {rank}'s object cannot be pickled: "
                f"{data[1:].decode()}. Pass plain data or tensors."
            )


def _unpack(data: bytes) -> Any:
    import torch

    def to_own_device(storage: Any, location: str) -> Any:
        if location == "cpu" or (own := get_device()).type != location.partition(":")[0]:
            return storage
        return storage.to(device=own)

    return torch.load(io.BytesIO(data), map_location=to_own_device, weights_only=False)

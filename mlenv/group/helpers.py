"""Small things that every distributed script needs."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, ParamSpec, TypeVar

from mlenv.errors import NotSetError, call_site
from mlenv.group import device
from mlenv.group.session import open_session, parents_context
from mlenv.registry.current import current
from mlenv.registry.getters import get_local_rank_optional, get_world_size, is_master
from mlenv.registry.state import usable_group
from mlenv.registry.topology import current_values
from mlenv.registry.tracing import traceable

if TYPE_CHECKING:
    import torch

_Parameters = ParamSpec("_Parameters")
_Result = TypeVar("_Result")


@traceable
def get_device() -> torch.device:
    """Return this rank's device; before `init()`, the one that it would choose."""
    if (session := open_session()) and session.is_live():
        return session.context.device
    if usable_group() is not None:
        return device.of_existing_group()[0]
    if context := parents_context():
        return context.device
    resolution, values = current_values()
    return device.place(None, None).device(values, resolution.launcher_in_use())


def _has_peers(helper: str) -> bool:
    if usable_group() is not None:
        return get_world_size() > 1
    if current().resolution.is_alone():
        return False
    raise NotSetError(
        f"{helper} at {call_site()} needs a process group, and this process is one of several "
        "with none. Call init() first; a rank's child, such as a DataLoader worker, cannot."
    )


def barrier() -> None:
    """Wait for every rank. Does nothing in a world of one."""
    if _has_peers("barrier()"):
        import torch.distributed as dist

        where, backends = device.of_existing_group()
        if "cpu" in backends or where.index is None:
            dist.barrier()
        else:
            dist.barrier(device_ids=[where.index])


@contextmanager
def master_first(local: bool = False) -> Iterator[None]:
    """Run the block on rank 0, or with `local=True` on each local rank 0, before the others."""
    if not _has_peers("master_first()"):
        yield
        return
    if local and get_local_rank_optional() is None:
        raise NotSetError("master_first(local=True) needs the local rank. Set LOCAL_RANK.")
    first = get_local_rank_optional() == 0 if local else is_master()
    if not first:
        barrier()
    yield
    # Skipped on an exception: the others must not go on with what the master left half done.
    if first:
        barrier()


def master_only(
    function: Callable[_Parameters, _Result],
) -> Callable[_Parameters, _Result | None]:
    """Make `function` run on rank 0 only, and return None elsewhere."""

    @functools.wraps(function)
    def on_master(*args: _Parameters.args, **kwargs: _Parameters.kwargs) -> _Result | None:
        return function(*args, **kwargs) if is_master() else None

    return on_master

"""`master_first()`, and the wait behind it."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import TYPE_CHECKING

from mlenv.errors import NotSetError
from mlenv.registry.getters import get_local_rank_optional, is_master
from mlenv.runtime.collectives import barrier
from mlenv.runtime.helpers import has_peers
from mlenv.runtime.session import open_session

if TYPE_CHECKING:
    from mlenv.runtime.messages import Awaited


def wait_long(call: str, awaited: Awaited) -> bool:
    """Wait outside torch, where there are links for that. Tell if no rank is known to have gone."""
    session = open_session()
    if monitor := session and session.linked_monitor:
        return monitor.waiter.wait(call, awaited, min(monitor.watch.times))
    return True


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

"""`init()`: makes the group, then starts what accompanies the job until `shutdown()`."""

from __future__ import annotations

import math
from datetime import timedelta
from typing import TYPE_CHECKING, Any

from mlenv.core.fields import STALL_LIMIT, STALL_WARNING, Field
from mlenv.registry.current import current
from mlenv.registry.state import state
from mlenv.runtime import startup, stopping
from mlenv.runtime.options import seconds
from mlenv.runtime.session import Context, open_session

if TYPE_CHECKING:
    import torch

_DEFAULT_STALL_WARNING = 120.0


def init(
    backend: str | None = None,
    *,
    device: torch.device | str | int | None = None,
    timeout: float | timedelta | None = None,
    rendezvous_timeout: float | timedelta | None = None,
    require_distributed: bool = False,
    stall_warning: float | timedelta | None = None,
    stall_limit: float | timedelta | None = None,
    **kwargs: Any,
) -> Context:
    """Choose the device, meet the other ranks and make the default process group.

    `timeout` bounds collectives and `rendezvous_timeout` the meeting. A collective that has lasted
    `stall_warning` is reported, and one that has lasted `stall_limit` ends the job. `kwargs` go to
    `torch.distributed.init_process_group`.
    """
    warning, limit = stall_times(stall_warning, stall_limit)
    earlier = open_session()
    context = startup.init(
        backend,
        device=device,
        timeout=timeout,
        rendezvous_timeout=rendezvous_timeout,
        require_distributed=require_distributed,
        **kwargs,
    )
    session = open_session()
    if session is not None and session is not earlier:
        from mlenv.runtime.companion import Companion, why_unwatched

        if limit < math.inf and context.world_size > 1 and (reason := why_unwatched(session)):
            state.warn_once(f"the stall limit has no effect: {reason}.")
        companion = Companion(session, session.meeting, warning, limit) if session.meeting else None
        session.companion = companion
        stopping.begin(companion)
    return context


def stall_times(warning: object = None, limit: object = None) -> tuple[float, float]:
    """Return the seconds until a report and until the exit; infinite for never."""

    def settle(name: str, given: object, field: Field[float], default: float) -> float:
        if given is None:
            setting = current().setting(field)
            return (setting.get() if setting else default) or math.inf
        is_zero = given is not False and given in (0, timedelta(0))
        return math.inf if is_zero else seconds(name, given) or math.inf

    return (
        settle("stall_warning", warning, STALL_WARNING, _DEFAULT_STALL_WARNING),
        settle("stall_limit", limit, STALL_LIMIT, 0),
    )

"""The seam between a session and the running job, which is loaded only here, and only if needed."""

from __future__ import annotations

import contextlib
import math
import threading
from typing import TYPE_CHECKING

from mlenv.registry.getters import get_job_id
from mlenv.registry.state import state
from mlenv.runtime.options import TORCHS_TIMEOUT, Options, watch_enabled

if TYPE_CHECKING:
    from mlenv.job.links import Links
    from mlenv.job.running import RunningJob
    from mlenv.runtime.session import Context

CANNOT_WATCH = "a fake group, or one under gevent's monkey patch, cannot be watched"


def reserved(options: Options) -> contextlib.AbstractContextManager[None]:
    """Keep the watch of `mlenv run` from the group that is made in the block."""
    from mlenv.job import running

    return running.reserved(options.limits())


def start(
    context: Context, options: Options, *, links: Links | None = None, is_own_group: bool
) -> RunningJob | None:
    """Watch the default group. `links` are those of its roll call, if it had one."""
    limits = options.limits()
    is_about_progress = options.progress_limit is not None or limits.progress_limit < math.inf
    if context.world_size == 1 and not is_about_progress:
        return None

    from mlenv.job import running
    from mlenv.job.watched import Watched

    watched = Watched(
        thread=threading.current_thread(),
        job_id=get_job_id() or "",
        local_rank=context.local_rank or 0,
        is_sampled=watch_enabled(),
        device=context.device,
        timeout=options.timeout or TORCHS_TIMEOUT,
    )
    if links is not None:
        return running.watch_linked(links, watched, limits)
    job = running.watch_default_group(watched, limits, is_own=is_own_group)
    if job is None and min(limits.stall_limit, limits.progress_limit) < math.inf:
        state.warn_once(f"the stall and progress limits have no effect: {CANNOT_WATCH}.")
    return job

"""The time from `init()` to `shutdown()`."""

from __future__ import annotations

import atexit
import sys
from contextlib import ExitStack
from dataclasses import dataclass
from typing import TYPE_CHECKING

from mlenv.core.log import debug
from mlenv.core.values import Values
from mlenv.errors import NotSetError, call_site
from mlenv.registry import setters
from mlenv.registry.checks import check_group
from mlenv.registry.compiling import traceable
from mlenv.registry.current import current
from mlenv.registry.getters import get_local_rank_optional, get_world_size
from mlenv.registry.state import state, usable_group
from mlenv.registry.topology import Topology, current_values, to_topology
from mlenv.registry.torch_bridge import BaseSession, default_group
from mlenv.runtime import device as devices
from mlenv.runtime import hooks

if TYPE_CHECKING:
    import torch  # not the lazy one, which the dataclass would load on Python 3.15

    from mlenv.job.running import RunningJob
    from mlenv.rendezvous.roll_call import RollCall
    from mlenv.runtime.teardown import Teardown


@dataclass(frozen=True, kw_only=True)
class Context(Topology):
    """What `init()` has settled: the whole `Topology`, and the attributes below.

    Leaving its `with` block shuts down what that `init()` began.

    Attributes:
        device: This rank's, which is also the current one.
        backend: The one that serves that device, such as "nccl".
        is_master: Whether this is rank 0.
        is_distributed: As `is_distributed()` says.

    Example:
        with env.init() as ctx:
            model.to(ctx.device)
    """

    # Stored pickles name this class by its module, so it stays here.

    rank: int
    world_size: int
    device: torch.device
    backend: str
    is_master: bool
    is_distributed: bool

    def __enter__(self) -> Context:
        session = open_session()
        if session and session.context is self:
            session.enter_block()
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        session = open_session()
        if session and session.context is self and session.leave_block():
            session.close(error)


def new_context(values: Values, launcher: str, device: torch.device, backend: str) -> Context:
    topology = to_topology(values, launcher)
    return Context(
        **vars(topology),
        device=device,
        backend=backend,
        is_master=topology.rank == 0,
        is_distributed=topology.world_size != 1 or topology.init_method is not None,
    )


class Session(BaseSession):
    """Owns what `init()` has opened, and closes it in reverse.

    One that has adopted a group has no `teardown`, since the group is not its own.
    """

    context: Context

    def __init__(
        self,
        context: Context,
        *,
        timeout: float | None = None,
        roll_call: RollCall | None = None,
        teardown: Teardown | None = None,
        job: RunningJob | None = None,
    ) -> None:
        group = default_group()
        assert group is not None
        super().__init__(group, call_site())
        self.context = context
        self.timeout = timeout
        self.job = job
        self._roll_call = roll_call
        self._teardown = teardown
        self._blocks: list[bool] = []  # for each open `with`: does leaving it close the session?
        self._later_inits = 0  # that have not had a `with`
        debug("rank %d of %d has begun its session", context.rank, context.world_size)

    @property
    def has_roll_call(self) -> bool:
        return self._roll_call is not None

    @property
    def owns_group(self) -> bool:
        return self._teardown is not None

    def note_later_init(self) -> None:
        self._later_inits += 1

    def enter_block(self) -> None:
        """Note a `with`. Only that of the `init()` which began the session will close it.

        Every `init()` returns the same context, so a `with` is taken for that of the latest one.
        """
        is_of_first_init = not self._blocks and self._later_inits == 0
        self._blocks.append(is_of_first_init)
        self._later_inits = max(0, self._later_inits - 1)

    def leave_block(self) -> bool:
        """Note the end of a `with`, and tell whether that should close the session."""
        return self._blocks.pop() if self._blocks else False

    def close(self, error: BaseException | None = None, *, is_at_exit: bool = False) -> None:
        """End the session, once. `error` is the exception with which the rank is leaving."""
        if not state.end_session(self):
            return
        failure = None if isinstance(error, SystemExit) and not error.code else error
        rank = self.context.rank
        cause = f"after {type(failure).__name__}" if failure else "in good order"
        debug("rank %d shuts down %s%s", rank, cause, ", at exit" if is_at_exit else "")
        with ExitStack() as parts:  # which are closed from the last to the first
            parts.callback(debug, "rank %d has shut down", rank)
            parts.callback(state.take_back_exports)
            if self._roll_call:
                parts.callback(self._roll_call.close, keep_links=not (failure or is_at_exit))
            elif self.job and self.owns_group:
                parts.callback(self.job.close_links)
            parts.callback(hooks.on_shutdown.run)
            if self._teardown:
                parts.callback(self._teardown.close)
            if self._teardown and self.is_live():
                parts.callback(self._teardown.run, failed=bool(failure), is_at_exit=is_at_exit)
            if self.job:
                parts.callback(self.job.end_session, failure)


def open_session() -> Session | None:
    """Return the session of `init()`, even if somebody else has since destroyed its group."""
    return state.session if isinstance(state.session, Session) else None


def parents_context() -> Context | None:
    """Return the context of the process that this one was forked from."""
    return state.parent.session.context if isinstance(state.parent.session, Session) else None


@traceable
def is_initialized() -> bool:
    """Tell whether this process is between `init()` and `shutdown()`.

    A group that only torch or a framework has made does not count until `init()` adopts it.
    """
    return state.session is not None and state.session.is_live()


@traceable
def get_device() -> torch.device:
    """Return this rank's device; before `init()`, the one that it would choose.

    Raises:
        ConfigError: Before `init()`, no GPU can be chosen: the local rank is unknown, or the node
            has more ranks than GPUs.

    Example:
        batch = batch.to(env.get_device())
    """
    session = open_session()
    if session and session.is_live():
        return session.context.device
    if usable_group() is not None:
        return devices.of_existing_group(get_local_rank_optional())[0]
    if context := parents_context():
        return context.device
    resolution, values = current_values()
    return devices.choose(None, None).device(values, resolution.launcher_in_use())


def has_peers(helper: str) -> bool:
    """Tell whether the call that `helper` names has other ranks to exchange anything with.

    Raises:
        NotSetError: There are some, and no group by which to reach them.
        ConfigError: The group, which `init()` has not checked, is at odds with the launcher.
    """
    if usable_group() is not None:
        if state.session is None and current().resolution.has_foreign_group:
            check_group(current().resolution, f"{helper} at {call_site()}")
        return get_world_size() > 1
    if current().resolution.is_alone():
        return False
    raise NotSetError(
        f"{helper} at {call_site()} needs a process group, and this process is one of several "
        "with none. Call init() first; a rank's child, such as a DataLoader worker, cannot."
    )


def shutdown() -> None:
    """Destroy the group if `init()` made it, and take back what `init()` exported.

    The end of `with init()` does this, and so does the process's exit. It may be called again, or
    without `init()`. Afterwards `init()` can begin anew.

    Example:
        env.init()
        train()
        env.shutdown()
    """
    if session := open_session():
        session.close(sys.exc_info()[1])
    hooks.on_shutdown.run()


def reset() -> None:
    """Forget assignments, requests to stop and `.env`; restore variables that mlenv wrote.

    Raises:
        ConfigError: It is called between `init()` and `shutdown()`.
    """
    with setters.before_init("reset()"):
        state.reset()
        hooks.on_shutdown.run()
        hooks.on_reset.run()


@atexit.register
def _shutdown_at_exit() -> None:
    if session := open_session():
        session.close(getattr(sys, "last_value", None), is_at_exit=True)

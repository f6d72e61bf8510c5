"""The time from `init()` to `shutdown()`."""

from __future__ import annotations

import atexit
import sys
from contextlib import ExitStack
from dataclasses import dataclass
from typing import TYPE_CHECKING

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

    from mlenv.job.monitor import Monitor
    from mlenv.rendezvous.roll_call import RollCall
    from mlenv.runtime.teardown import Teardown


@dataclass(frozen=True, kw_only=True)
class Context(Topology):
    """What `init()` settled. Leaving its `with` block shuts down what that `init()` began."""

    rank: int
    world_size: int
    device: torch.device
    backend: str
    is_master: bool
    is_distributed: bool

    def __enter__(self) -> Context:
        if (session := open_session()) and session.context is self:
            session.enter_block()
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        if (session := open_session()) and session.context is self and session.leave_block():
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
    """Owns what `init()` has opened. One that has adopted a group has only its exports."""

    context: Context

    def __init__(
        self,
        context: Context,
        *,
        timeout: float | None = None,
        roll_call: RollCall | None = None,
        teardown: Teardown | None = None,
        monitor: Monitor | None = None,
    ) -> None:
        group = default_group()
        assert group is not None
        super().__init__(group, call_site())
        self.context, self.timeout, self.monitor = context, timeout, monitor
        self._roll_call, self._teardown = roll_call, teardown
        self._blocks: list[bool] = []  # for each open `with`: does leaving it close the session?
        self._later_inits = 0  # that have not had a `with`

    @property
    def linked_monitor(self) -> Monitor | None:
        """The monitor, if it can reach the other ranks'."""
        return self.monitor if self.monitor and self.monitor.is_linked and self.is_live() else None

    def note_later_init(self) -> None:
        self._later_inits += 1

    def enter_block(self) -> None:
        """Every `init()` returns the same context, so each later one gets the next `with`."""
        self._blocks.append(not self._blocks and not self._later_inits)
        self._later_inits = max(0, self._later_inits - 1)

    def leave_block(self) -> bool:
        return bool(self._blocks) and self._blocks.pop()

    def close(self, error: BaseException | None = None, *, is_at_exit: bool = False) -> None:
        if not state.end_session(self):
            return
        failure = None if isinstance(error, SystemExit) and not error.code else error
        with ExitStack() as parts:  # which are closed from the last to the first
            parts.callback(state.take_back_exports)
            if self._roll_call:
                parts.callback(self._roll_call.close, keep_links=not (failure or is_at_exit))
            parts.callback(hooks.on_shutdown.run)
            if self._teardown:
                parts.callback(self._teardown.close)
            if self._teardown and self.is_live():
                parts.callback(self._teardown.run, failed=bool(failure), is_at_exit=is_at_exit)
            if self.monitor:
                parts.callback(self.monitor.close, failure)


def open_session() -> Session | None:
    """Return the session of `init()`, even if somebody else has since destroyed its group."""
    return state.session if isinstance(state.session, Session) else None


def parents_context() -> Context | None:
    """Return the context of the process that this one was forked from."""
    return state.parent.session.context if isinstance(state.parent.session, Session) else None


@traceable
def is_initialized() -> bool:
    """Tell whether this process is between `init()` and `shutdown()`."""
    return state.session is not None and state.session.is_live()


@traceable
def get_device() -> torch.device:
    """Return this rank's device; before `init()`, the one that it would choose."""
    if (session := open_session()) and session.is_live():
        return session.context.device
    if usable_group() is not None:
        return devices.of_existing_group(get_local_rank_optional())[0]
    if context := parents_context():
        return context.device
    resolution, values = current_values()
    return devices.choose(None, None).device(values, resolution.launcher_in_use())


def has_peers(helper: str) -> bool:
    if usable_group() is not None:
        if state.session is None and (resolution := current().resolution).has_foreign_group:
            check_group(resolution, f"{helper} at {call_site()}")
        return get_world_size() > 1
    if current().resolution.is_alone():
        return False
    raise NotSetError(
        f"{helper} at {call_site()} needs a process group, and this process is one of several "
        "with none. Call init() first; a rank's child, such as a DataLoader worker, cannot."
    )


def shutdown() -> None:
    """Destroy the group if `init()` made it, and take back what `init()` exported."""
    if session := open_session():
        session.close(sys.exc_info()[1])
    hooks.on_shutdown.run()


def reset() -> None:
    """Forget assignments, requests to stop and `.env`; restore variables that mlenv wrote."""
    with setters.before_init("reset()"):
        state.reset()
        hooks.on_shutdown.run()
        hooks.on_reset.run()


@atexit.register
def _shutdown_at_exit() -> None:
    if session := open_session():
        session.close(getattr(sys, "last_value", None), is_at_exit=True)

"""The time from `init()` to `shutdown()`."""

from __future__ import annotations

import atexit
import sys
import traceback
from contextlib import ExitStack
from dataclasses import dataclass
from types import CodeType
from typing import TYPE_CHECKING, Protocol

from mlenv.errors import call_site, calling_frame
from mlenv.registry.state import state
from mlenv.registry.topology import Topology
from mlenv.registry.torch_bridge import BaseSession, Group, traceable
from mlenv.runtime.teardown import destroy_group

if TYPE_CHECKING:
    import torch

    from mlenv.rendezvous.links import Meeting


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


def _is_failure(error: BaseException | None) -> bool:
    return error is not None and not (isinstance(error, SystemExit) and not error.code)


class Companion(Protocol):
    def close(self, error: BaseException | None) -> None: ...


class Session(BaseSession):
    """Owns what `init()` has opened, and closes it in reverse: threads, group, store, exports."""

    def __init__(
        self,
        context: Context,
        group: Group,
        resources: ExitStack,
        *,
        made_group: bool,
        meeting: Meeting | None,
    ) -> None:
        super().__init__(group, call_site())
        self.context = context
        self.meeting = meeting
        self.companion: Companion | None = None
        self._resources = resources
        self._made_group = made_group
        self._blocks: list[bool] = []  # for each open `with`: does leaving it close the session?
        self._first_callers = _callers()
        self._later_callers: dict[CodeType, int] | None = None  # of an `init()` with no `with` yet

    def note_later_init(self) -> None:
        self._later_callers = _callers()

    def enter_block(self) -> None:
        self._blocks.append(not self._blocks and not self._is_block_of_later_init())
        self._later_callers = None

    def _is_block_of_later_init(self) -> bool:
        """Every `init()` returns the same context, so only a `with`'s place tells whose it is.

        It is the first one's if it stands in a function that led to the first `init()`, and the
        later one was called before its own line.
        """
        if self._later_callers is None:
            return False
        frame = calling_frame()
        is_in_statement = self._later_callers.get(frame.f_code, -1) >= frame.f_lineno
        return is_in_statement or frame.f_code not in self._first_callers

    def leave_block(self) -> bool:
        return bool(self._blocks) and self._blocks.pop()

    def close(self, error: BaseException | None = None) -> None:
        if not state.end_session(self):
            return
        failure = error if _is_failure(error) else None
        with self._resources:
            self._resources.callback(state.close_stop)
            if self._made_group and self.is_live():
                self._resources.callback(destroy_group, failed=failure is not None)
            if self.companion is not None:
                self.companion.close(failure)


def _callers() -> dict[CodeType, int]:
    """Return the line at which each function on the user's stack stands."""
    frames = list(traceback.walk_stack(calling_frame()))
    return {frame.f_code: line for frame, line in reversed(frames)}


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


def shutdown() -> None:
    """Destroy the group if `init()` made it, and take back what `init()` exported."""
    if session := open_session():
        session.close(sys.exc_info()[1])
    state.close_stop()


@atexit.register
def _shutdown_at_exit() -> None:
    if session := open_session():
        session.close(getattr(sys, "last_value", None))

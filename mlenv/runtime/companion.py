"""The threads that accompany a session, and their parts."""

from __future__ import annotations

import math

from mlenv.core.torch_errors import is_failed_collective
from mlenv.rendezvous.links import Meeting
from mlenv.runtime import locations, torch_private
from mlenv.runtime.long_waits import Releases, Waiter
from mlenv.runtime.messages import Goodbye, Hello, Part
from mlenv.runtime.monitor import Coordinator, Monitor
from mlenv.runtime.session import Session
from mlenv.runtime.stop_agreement import Agreement, Decisions
from mlenv.runtime.watch import Inquiries, Limits, Watch


def why_unwatched(session: Session) -> str | None:
    if session.meeting is None:
        return "it needs a roll call, and a connection from every rank to the master's other ports"
    return torch_private.why_blind(session.context.backend)


class Companion:
    def __init__(self, session: Session, meeting: Meeting, warning: float, limit: float) -> None:
        context = session.context
        limits = Limits(math.inf, math.inf) if why_unwatched(session) else Limits(warning, limit)
        self._monitor = monitor = Monitor(meeting)
        self._watch = Watch(monitor, context, limits)
        self.agreement, self.waiter = Agreement(monitor), Waiter(monitor)
        monitor.parts = (self._watch, self.agreement, self.waiter)
        self._coordinator = None
        if meeting.links:
            self._coordinator = leader = Coordinator(meeting)
            leader.parts = (Inquiries(leader), Decisions(leader), Releases(leader))
            leader.start()
        monitor.send(Hello(meeting.nonce, context.rank, context.local_rank == 0))
        monitor.start()

    def add(self, part: Part) -> None:
        self._monitor.parts = (*self._monitor.parts, part)

    def close(self, error: BaseException | None) -> None:
        try:
            if error is not None and is_failed_collective(error):
                self._watch.report_failure(error)
        finally:
            how = "has left the job"
            if error is not None:
                how += f" with {type(error).__name__} at {locations.of_error(error)}"
            self._monitor.end(Goodbye(how))
            if self._coordinator:
                self._coordinator.end()

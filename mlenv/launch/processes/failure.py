"""How ranks have ended."""

from __future__ import annotations

import signal
from dataclasses import dataclass

from mlenv.launch.processes import system


@dataclass
class Failure:
    index: int
    time: float
    status: int  # as `subprocess` gives it: negative for a signal
    summary: str = ""
    traceback: str = ""
    is_consequence: bool = False  # a broken connection, which another rank's end would explain
    exception: bytes = b""
    stall: str = ""  # it left at the stall limit, with this sentence on the rank at fault

    @property
    def is_crash(self) -> bool:
        """Tell whether this is more than what a SIGTERM to the job may lead to."""
        has_raised = bool(self.summary) and not self.is_consequence
        return (
            has_raised or bool(self.stall) or (self.status < 0 and -self.status != signal.SIGTERM)
        )

    def ending(self) -> str:
        """Return the rest of a sentence that begins with the rank."""
        if self.summary:
            return f"raised {self.summary.splitlines()[0]}"
        if self.status >= 0:
            return f"exited with status {self.status}" + ("" if self.status else ", too early")
        name = system.signal_name(-self.status)
        return f"was killed by {name}" + ", perhaps for lack of memory" * (name == "SIGKILL")


@dataclass
class Outcome:
    failures: list[Failure]  # the cause comes first
    unfinished: list[int]  # the ranks that still ran at the time limit, or when told to end
    problem: str = ""  # why no rank was started
    ran_to_end: bool = False  # every rank has ended well, and `should_stop()` had not told it to
    has_lost_output: bool = False  # a log file could not be written

"""The note by which a rank of `mlenv run` keeps its launcher told where it is.

The ranks' own watch needs a group, and ends with the ranks. With these notes the launcher covers
the rest: the waits for a group to be made or destroyed, and who was waiting when a rank died.
"""

from __future__ import annotations

import contextlib
import math
import os
import threading
import time
from dataclasses import dataclass, replace

from mlenv.core import wire
from mlenv.job import frames, running
from mlenv.job.calls import Call, kind_of_call
from mlenv.job.channels import RunningClock
from mlenv.job.frames import Stack
from mlenv.job.status import State, Status, Wait

INTERVAL = 0.5  # between two notes
_TIME_TO_DIE = 10.0  # after a wait has failed. `init()` has it reported first
_SHORTEST_WAIT = 0.5  # that is worth remembering
_ROLL_CALL = "the roll call of init()"
_MEETINGS_IN_TORCH = ("init_process_group", "destroy_process_group")


@dataclass(frozen=True)
class Note(wire.Message):
    status: Status
    time: float = 0.0  # Unix, as are the other times
    is_meeting: bool = False  # its wait is for a group to be made or destroyed
    last_wait: Status | None = None  # as it was in the present or the last long wait
    last_wait_at: float = 0.0
    first_progress: float = 0.0  # 0 before there has been any
    stall_warning: float = math.inf
    stall_limit: float = math.inf

    @property
    def is_or_was_just_waiting(self) -> bool:
        """Tell whether this note or the one before it has found the rank in a long wait."""
        return self.last_wait is not None and self.time - self.last_wait_at < 2 * INTERVAL

    def has_waited_until(self, moment: float) -> bool:
        """Tell whether the rank was in a long wait at that Unix time, or just before."""
        return self.last_wait is not None and moment - self.last_wait_at < _TIME_TO_DIE


def read(path: str) -> Note | None:
    """Return a rank's note. There is none before its script has imported torch."""
    for _ in range(3):  # it may be caught in the middle of a write
        with contextlib.suppress(OSError), open(path, "rb") as file:
            if note := wire.decode(file.readline(wire.SIZE_LIMIT), Note):
                return note
    return None


class Writer:
    """The rank's side. The observer's thread calls `tick()`."""

    def __init__(self, path: str) -> None:
        self._path = path
        self._descriptor: int | None = None
        self._clock = RunningClock()
        self._note = Note(Status(0))
        self._place: object = None
        self._at_place_since = 0.0
        self._meeting = ""
        self._in_meeting_since = 0.0

    def tick(self) -> None:
        self._clock.advance()
        stack = frames.of_running_thread(threading.main_thread())
        place = [(id(frame.f_code), line) for frame, line in stack]
        if place != self._place or not place:
            self._place = place
            self._at_place_since = self._clock.now
        meeting = _meeting_in(stack)
        if meeting != self._meeting:
            self._meeting = meeting
            self._in_meeting_since = self._clock.now
        if meeting or not 0 <= time.time() - self._note.time < INTERVAL:
            self._note = self._next_note(stack)
            self._write()

    def _next_note(self, stack: Stack) -> Note:
        now = self._clock.now
        status, first_progress = running.glance() or (_status_at(stack), 0.0)
        if self._meeting:
            wait = Wait(self._meeting, now - self._in_meeting_since, is_certain=True)
            status = replace(status, state=State.WAITS, wait=wait)
        idle = math.inf if status.idle is None else status.idle
        status = replace(status, standing=min(now - self._at_place_since, idle))
        limits = running.limits()
        note = replace(
            self._note,
            status=status,
            time=time.time(),
            is_meeting=bool(self._meeting),
            first_progress=self._note.first_progress or first_progress,
            stall_warning=limits.stall_warning,
            stall_limit=limits.stall_limit,
        )
        if status.waited >= _SHORTEST_WAIT:
            return replace(note, last_wait=status, last_wait_at=note.time)
        return note

    def _write(self) -> None:
        """Write over the last note in place, which reaches no disk and no file server."""
        with contextlib.suppress(OSError):  # someone has cleaned TMPDIR
            if self._descriptor is None:
                self._descriptor = os.open(self._path, os.O_WRONLY | os.O_CREAT)
            os.lseek(self._descriptor, 0, os.SEEK_SET)
            os.write(self._descriptor, f"{wire.encode(self._note)}\n".encode())


def _status_at(stack: Stack) -> Status:
    """Return what can be said without a group. The launcher knows the rank, host and pid."""
    return frames.with_place(Status(0, state=State.RUNS), stack)


def _meeting_in(stack: Stack) -> str:
    """Return the outermost call in which the thread waits for all other ranks, without a group."""
    for frame, _ in reversed(stack):
        module = frames.module_of(frame)
        if frame.f_code.co_name == "<module>":
            continue
        if module == "mlenv.rendezvous.joining":
            return _ROLL_CALL
        if module == frames.C10D and frame.f_code.co_name in _MEETINGS_IN_TORCH:
            return frame.f_code.co_name
    is_destroying = bool(stack) and kind_of_call(stack[0][0]) is Call.DESTRUCTION
    return "destroy_process_group" if is_destroying else ""

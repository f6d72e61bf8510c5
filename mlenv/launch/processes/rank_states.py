"""Where a script's ranks are, from what they and their supervisor have left in the folder."""

from __future__ import annotations

import contextlib
import os
import socket
import time
from collections.abc import Callable, Iterable
from dataclasses import replace

from mlenv.core.waiting import poll
from mlenv.job import whereabouts
from mlenv.job.frames import UNKNOWN_LINE
from mlenv.job.status import State, Status, Wait
from mlenv.job.whereabouts import Note
from mlenv.launch.processes import exit_notes
from mlenv.launch.processes.folder import EXIT_STATUS, PIDS, SCRIPT_ENDED, STACK, WHERE, Folder
from mlenv.launch.processes.local_job import LocalJob

_SILENT_AFTER = 3.0
_TIME_FOR_STACKS = 0.5
_TIME_FOR_LAST_LINES = 0.05  # of a stack, which is written a line at a time


class RankStates:
    """Both the supervisor and `mlenv run` read them."""

    def __init__(self, job: LocalJob, folder: Folder) -> None:
        self._ranks = [int(setup.environ["RANK"]) for setup in job.ranks]
        self._folder = folder
        self._pids: list[int] = []

    def pids(self) -> list[int]:
        """Return the ranks' process ids, or nothing before they have started."""
        if not self._pids:
            with contextlib.suppress(OSError):
                found = self._folder.get(PIDS)
                assert isinstance(found, list)
                self._pids = found
        return self._pids

    def notes(self) -> list[Note]:
        """Return one for each rank, by index, as far as it is still true."""
        return [self._note(index) for index in range(len(self._ranks))]

    def _note(self, index: int) -> Note:
        note = whereabouts.read(self._folder.file(WHERE, index))
        if note is None:
            note = Note(Status(0, state=State.RUNS, where=UNKNOWN_LINE))
        elif time.time() - note.time > _SILENT_AFTER:
            note = replace(note, status=Status(0), is_meeting=False)
        note = self._after_its_end(index, note)
        last_wait = self._with_identity(index, note.last_wait) if note.last_wait else None
        return replace(note, status=self._with_identity(index, note.status), last_wait=last_wait)

    def _after_its_end(self, index: int, note: Note) -> Note:
        """Correct the note of a rank whose script has ended."""
        failure = exit_notes.noted_failure(self._folder, index)
        if failure is not None:
            status = Status(
                0, state=State.FAILED, where=failure.place, detail=failure.summary.strip()
            )
            if failure.is_consequence and not note.has_waited_until(failure.time):
                # It had only just begun to wait, when the others gave up.
                last_wait = replace(status, wait=Wait("communication", 1.0))
                note = replace(note, last_wait=last_wait, last_wait_at=failure.time)
        elif self._folder.has(EXIT_STATUS, index):
            has_failed = self._folder.get(EXIT_STATUS, index) != 0
            status = Status(0, state=State.FAILED if has_failed else State.LEFT)
        elif self._folder.has(SCRIPT_ENDED, index):
            status = Status(0, state=State.LEFT)
        else:
            return note
        return replace(note, status=status, is_meeting=False)

    def _with_identity(self, index: int, status: Status) -> Status:
        pid = self.pids()[index] if self.pids() else 0
        return replace(status, rank=self._ranks[index], host=socket.gethostname(), pid=pid)

    def without_line(self) -> list[int]:
        """Return the indices of those that have no note yet, since they have not imported torch."""
        notes = enumerate(self.notes())
        return [index for index, note in notes if note.status.is_live and not note.time]

    def awaited_worker(self, index: int) -> int | None:
        """Return the pid of the DataLoader worker that a rank was last seen waiting for."""
        note = whereabouts.read(self._folder.file(WHERE, index))
        return note.status.worker if note else None

    def collect_stacks(self, indices: Iterable[int], ask: Callable[[], object]) -> None:
        """Have `ask` signal some processes, and wait until these ranks' files have grown."""
        sizes = {index: self._size_of_stack(index) for index in indices}
        if sizes:
            ask()
            poll(
                lambda: all(self._size_of_stack(i) > n for i, n in sizes.items()), _TIME_FOR_STACKS
            )
            time.sleep(_TIME_FOR_LAST_LINES)

    def forget_stacks(self, indices: Iterable[int]) -> None:
        for index in indices:
            with contextlib.suppress(OSError):
                os.truncate(self._folder.file(STACK, index), 0)

    def _size_of_stack(self, index: int) -> int:
        try:
            return os.path.getsize(self._folder.file(STACK, index))
        except OSError:
            return 0

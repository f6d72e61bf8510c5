"""What the supervisor finds out about a script's ranks before it ends them."""

from __future__ import annotations

import contextlib
import functools
import os

from mlenv.job.whereabouts import Note
from mlenv.launch.processes import system
from mlenv.launch.processes.folder import STACK, Folder
from mlenv.launch.processes.local_job import LocalJob
from mlenv.launch.processes.rank_processes import RankProcesses
from mlenv.launch.processes.rank_states import RankStates


class Evidence:
    """Stacks come from `faulthandler`, which needs no GIL. A forked worker has inherited it."""

    def __init__(self, job: LocalJob, folder: Folder, ranks: RankProcesses) -> None:
        self._is_possible = job.is_script and system.STACK_SIGNAL is not None
        self._folder = folder
        self._ranks = ranks
        self._states = RankStates(job, folder) if job.is_script else None
        self.notes: list[Note] = []  # as the ranks were when their end was decided

    def take_notes(self) -> None:
        self.notes = self._states.notes() if self._states else []

    def ask_for_lines(self) -> None:
        """Signal the ranks whose line only their stack can tell. The caller waits for that."""
        if self._states and self._is_possible:
            self._ask(self._states.without_line())

    def save_stacks(self) -> None:
        """Have each rank that may hold up the others dump its threads, and then its worker."""
        if not self._states or not self._is_possible:
            return
        late = [index for index in self._ranks.running if not self.notes[index].status.waited]
        self._states.collect_stacks(late, functools.partial(self._ask, late))
        for index in late:
            self.save_workers_stack(index)

    def save_workers_stack(self, index: int) -> None:
        """Add the stack of the DataLoader worker that a rank waits for, if it does."""
        if not self._states or not system.STACK_SIGNAL:
            return
        worker = self._states.awaited_worker(index)
        with contextlib.suppress(OSError):  # it has ended, or someone has cleaned TMPDIR
            if worker and os.getsid(worker) == self._states.pids()[index]:
                with open(self._folder.file(STACK, index), "a") as file:
                    file.write(f"\nThe DataLoader worker that it waits for (pid {worker}):\n")
                ask = functools.partial(system.send, worker, system.STACK_SIGNAL)
                self._states.collect_stacks([index], ask)

    def _ask(self, indices: list[int]) -> None:
        assert system.STACK_SIGNAL is not None
        self._ranks.send(system.STACK_SIGNAL, indices)

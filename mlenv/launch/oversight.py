"""The launcher's own watch over a script's ranks, from their first line to their exit.

It covers what theirs cannot, which needs a group: the waits for one to be made or destroyed, and
`mlenv status` in the meantime. It also says when all ranks stand still.
"""

from __future__ import annotations

import contextlib
import selectors
import threading
import time
from collections.abc import Callable, Iterator
from dataclasses import replace

from mlenv.core.threads import start_thread
from mlenv.core.values import Environment
from mlenv.core.wording import on_one_line
from mlenv.errors import STALL_STATUS
from mlenv.job import stall_report
from mlenv.job.observer import job_id_in
from mlenv.job.status import Job, State, Status
from mlenv.job.status_socket import BY_LAUNCHER, Address, StatusServer, name_for
from mlenv.job.whereabouts import Note
from mlenv.launch.attempts import Attempt, Nodes
from mlenv.launch.processes import stacks
from mlenv.launch.processes.caller import Launch
from mlenv.launch.processes.failure import Failure, Reason
from mlenv.launch.processes.folder import Folder
from mlenv.launch.processes.local_job import LocalJob
from mlenv.launch.processes.rank_states import RankStates

_TICK = 0.5
_FIRST_TICK = 0.05  # until the ranks have started
_WARNINGS_IN_STANDSTILL = 5
_QUIET_SHARE = 0.6  # of a wait. If another node has asked within that, it has reported too
_QUIET_AT_LIMIT = 3.0


class Oversight:
    """One node's, for one attempt."""

    def __init__(
        self,
        attempt: Attempt,
        job: LocalJob,
        folder: Folder,
        running: Launch,
        nodes: Nodes,
        say: Callable[[str], None],
    ) -> None:
        self._attempt = attempt
        self._job = job
        self._folder = folder
        self._running = running
        self._nodes = nodes
        self._say = say
        self._states = RankStates(job, folder)
        self._job_id = ""
        self._asking = threading.Lock()  # for stacks
        self._reported_wait = 0.0  # how long the present one had lasted at the last report
        self._next_standstill = 0.0  # when to look at the other nodes for one
        self._has_said_standstill = False
        self.stall: Failure | None = None  # for which the ranks were ended
        self.first_progress: float | None = None  # a Unix time

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        """Watch during the block. A program leaves no notes."""
        is_over = threading.Event()
        if self._job.is_script:
            start_thread(
                "oversight", lambda: self._run(is_over), "only the ranks' groups are watched"
            )
        try:
            yield
        finally:
            is_over.set()

    def statuses(self) -> list[Status]:
        """Return where this node's ranks are. Any thread may call this."""
        with self._asking:
            asked = self._states.without_line()
            self._states.collect_stacks(asked, self._running.ask_for_lines)
            lines = {index: stacks.place_in(self._folder.stack(index)) for index in asked}
            self._states.forget_stacks(asked)
        job = Job(self._job_id, time.time() - self._attempt.job_began, self._attempt.number)
        statuses = []
        for index, note in enumerate(self._states.notes()):
            status = replace(note.status, job=job)
            if line := lines.get(index):
                status = replace(status, where=line)
            statuses.append(status)
        return statuses

    def end_at_limit(self, stall: Failure) -> None:
        self.stall = self.stall or stall
        self._running.end_at_limit()

    def _run(self, is_over: threading.Event) -> None:
        while not self._states.pids():
            if is_over.wait(_FIRST_TICK):
                return
        self._job_id = job_id_in(Environment(self._job.ranks[0].environ))
        with selectors.DefaultSelector() as selector, contextlib.ExitStack() as servers:
            for index, pid in enumerate(self._states.pids()):
                servers.callback(self._serve_status(selector, index, pid).close)
            while not is_over.is_set() and self.stall is None:
                self._look(self._states.notes())
                for key, _ in selector.select(_TICK) if selector.get_map() else ():
                    key.data()
                if not selector.get_map():  # only Linux has the sockets
                    is_over.wait(_TICK)

    def _serve_status(self, selector: selectors.BaseSelector, index: int, pid: int) -> StatusServer:
        def survey(_: object) -> None:
            for status in self._nodes.survey() or ():
                server.tell(status)

        layout = self._attempt.layout
        server = StatusServer(selector, lambda: self.statuses()[index], survey)
        world = BY_LAUNCHER + name_for(f"{layout.run_id} {self._attempt.job_began}")
        server.listen(Address.of(world, layout.ranks[index], sum(layout.sizes), pid, self._job_id))
        return server

    def _look(self, notes: list[Note]) -> None:
        if self.first_progress is None:
            self.first_progress = min(
                filter(None, (note.first_progress for note in notes)), default=None
            )
        meeting = [note for note in notes if note.is_meeting]
        if meeting and sum(self._attempt.layout.sizes) > 1:
            self._check_wait(max(meeting, key=lambda note: note.status.waited))
        else:
            self._reported_wait = 0.0
        if self._attempt.layout.node_rank == 0 and not self._has_said_standstill:
            self._check_standstill(notes)

    def _check_wait(self, note: Note) -> None:
        """Report at the warning, whenever the wait has doubled, and at the limit."""
        waited = note.status.waited
        if waited < self._reported_wait:  # it is a later one
            self._reported_wait = 0.0
        if waited >= note.stall_limit:
            self._report(note.status, _QUIET_AT_LIMIT, is_past_limit=True)
        elif waited >= max(note.stall_warning, 2 * self._reported_wait):
            self._reported_wait = waited
            self._report(note.status, _QUIET_SHARE * waited, is_past_limit=False)

    def _report(self, waiter: Status, quiet: float, *, is_past_limit: bool) -> None:
        others = self._nodes.survey(unless_asked_within=quiet)
        if others is None:
            return
        own = {status.rank: status for status in self.statuses()}
        if own[waiter.rank].waited < waiter.waited:
            return  # it has gone on meanwhile
        verdict = stall_report.on_wait_without_watch(own[waiter.rank], [*own.values(), *others])
        lines = [on_one_line(line) for line in verdict.cause.splitlines()]
        if not is_past_limit:
            self._say("\n  ".join(lines))
            return
        stall = Failure(
            Reason.STALL,
            time.time(),
            STALL_STATUS,
            text=" ".join([*lines, "That is past the stall limit."]),
            ranks_at_fault=[int(rank) for rank in verdict.ranks_at_fault.split()],
            stalled_seconds=verdict.seconds,
        )
        self._nodes.declare_stall(stall)
        self.end_at_limit(stall)

    def _check_standstill(self, notes: list[Note]) -> None:
        """Say once if no rank of the job has moved for long, and none waits for another."""
        seconds = _WARNINGS_IN_STANDSTILL * notes[0].stall_warning
        is_due = time.monotonic() >= self._next_standstill
        if not is_due or not all(_stands(note.status, seconds) for note in notes):
            return
        self._next_standstill = time.monotonic() + seconds / _WARNINGS_IN_STANDSTILL
        statuses = [*self.statuses(), *(self._nodes.survey() or ())]
        if all(_stands(status, seconds) for status in statuses):
            self._has_said_standstill = True
            shortest = min(status.standing for status in statuses)
            headline = f"every rank has stood at one line for {shortest:.0f} s."
            places = map(on_one_line, stall_report.places_of(statuses))
            self._say("\n  ".join([headline, *places]))


def _stands(status: Status, seconds: float) -> bool:
    return status.state is State.RUNS and status.standing >= seconds

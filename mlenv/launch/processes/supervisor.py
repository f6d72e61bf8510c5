"""The parent of one job's ranks. It starts them here, and `supervision` sees that all of them end.

It is a process of its own so that it can still end them after the caller was killed.
"""

from __future__ import annotations

import contextlib
import gc
import os
import pickle
import shutil
import signal
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from mlenv.core.log import debug
from mlenv.launch.processes import python_private, starting, system
from mlenv.launch.processes.event_loop import Abandoned, EventLoop
from mlenv.launch.processes.failure import Outcome
from mlenv.launch.processes.folder import OUTCOME, PIDS, Folder
from mlenv.launch.processes.job_output import JobOutput
from mlenv.launch.processes.local_job import LocalJob
from mlenv.launch.processes.output import write_all
from mlenv.launch.processes.rank import Rank
from mlenv.launch.processes.rank_processes import RankProcesses
from mlenv.launch.processes.supervision import Supervision


class Descriptors(NamedTuple):
    """Those that a supervisor gets beside its standard ones; -1 for none."""

    outcome_pipe: int = -1
    ranks_input: int = -1
    # The caller's own streams, for what the ranks' children print after the job.
    callers_stdout: int = -1
    callers_stderr: int = -1
    listener: int = -1  # the store's socket, for the first rank of `spawn()`


NO_DESCRIPTORS = Descriptors()


@dataclass(frozen=True)
class Supervisor:
    """The role of the supervisor. Its stdin brings `orders`, and its output is the ranks'."""

    job: LocalJob
    folder: Folder
    descriptors: Descriptors = NO_DESCRIPTORS
    # What the zygote has found.
    why_not_fork: str = ""
    problem: str = ""  # why no rank can be started

    def with_descriptors(self, descriptors: Sequence[int]) -> Supervisor:
        return replace(self, descriptors=Descriptors(*descriptors))

    def run(self) -> Rank | None:
        system.hold_signals(True)
        if self.problem:
            self._report(Outcome([], [], self.problem))
            return None
        job = self.job
        if self.why_not_fork and job.start_method != "spawn":
            debug("the ranks are not forked, since %s", self.why_not_fork)
            job = replace(job, start_method="spawn")
        self._prepare_to_fork(job)

        loop = EventLoop()
        ranks = RankProcesses(loop, are_programs=job.is_program)
        output = JobOutput(job)
        try:
            for index in range(len(job.ranks)):
                listener = self.descriptors.listener if index == 0 else -1
                rank = Rank(job, self.folder, index, listener)
                child = self._start(rank, output)
                if child is None:
                    return rank  # this process is that rank
                ranks.add(index, child)
            self.folder.put(PIDS, None, ranks.pids)
        except OSError as error:
            ranks.kill_all()
            self._report(Outcome([], [], f"Cannot start the ranks: {error}."))
            return None

        # Only from here on are there threads, which a fork would not take along.
        if job.start_method != self.job.start_method:
            output.say(f"{self.why_not_fork}, so each rank is a fresh interpreter.")
        self._supervise(Supervision(job, self.folder, loop, ranks, output))
        self._outlast_caller(output)
        return None

    def _prepare_to_fork(self, job: LocalJob) -> None:
        if system.IS_POSIX:
            signal.signal(signal.SIGCHLD, signal.SIG_DFL)  # the zygote ignores it
            system.reset_signal_handlers()  # or a new rank would seem to have handlers of its own
            own = self.descriptors
            starting.close_in_forks(own.outcome_pipe, own.callers_stdout, own.callers_stderr)
        if job.is_function:
            # Torch's would unregister its operators, which takes longer than a rank's start.
            python_private.forget_finalizers()
            if job.start_method == "fork":
                python_private.forget_exit_handlers()  # they are the user's program's
        gc.freeze()  # keeps a rank's collector off the pages that it shares

    def _start(self, rank: Rank, output: JobOutput) -> starting.Child | None:
        """Start a rank's process, and return that; in a forked rank itself, None."""
        job = rank.job
        has_input = self._has_input(rank.index)
        ranks_input = self.descriptors.ranks_input
        stdin = os.dup(ranks_input) if has_input else os.open(os.devnull, os.O_RDONLY)
        stdout, stderr = output.open(rank.index, may_prompt=has_input or rank.index == 0)
        streams = starting.Streams(stdin, stdout, stderr)
        child = rank.start(streams)
        if child is not None:
            system.close_all({*streams, rank.listener})
            debug("started local rank %d by %s, pid %d", rank.index, job.start_method, child.pid)
        return child

    def _has_input(self, index: int) -> bool:
        """A terminal is every rank's, for a debugger. Other input would be split between them."""
        ranks_input = self.descriptors.ranks_input
        return ranks_input >= 0 and (index == 0 or os.isatty(ranks_input))

    def _supervise(self, supervision: Supervision) -> None:
        try:
            self._report(supervision.run())
        except Abandoned:
            supervision.kill_all()
            shutil.rmtree(self.folder.path, ignore_errors=True)  # the caller no longer can
        except Exception:
            supervision.kill_all()
            raise

    def _report(self, outcome: Outcome) -> None:
        if self.descriptors.outcome_pipe < 0:
            self.folder.put(OUTCOME, None, outcome)
        else:
            with contextlib.suppress(BrokenPipeError):
                write_all(self.descriptors.outcome_pipe, pickle.dumps(outcome))

    def _outlast_caller(self, output: JobOutput) -> None:
        """Let the caller go, and carry the output of the ranks' children for as long as they live.

        Under `python` they would hold the caller's streams themselves.
        """
        own = self.descriptors
        if self.job.is_function or own.outcome_pipe < 0:
            return
        os.dup2(own.callers_stdout, 1)
        os.dup2(own.callers_stderr, 2)
        system.close_all((own.outcome_pipe, own.ranks_input))
        output.wait_for_end()

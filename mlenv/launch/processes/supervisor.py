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

from mlenv.core.log import debug
from mlenv.launch.processes import python_private, starting, system
from mlenv.launch.processes.event_loop import Abandoned, EventLoop
from mlenv.launch.processes.failure import Outcome
from mlenv.launch.processes.folder import OUTCOME, Folder
from mlenv.launch.processes.job_output import JobOutput
from mlenv.launch.processes.local_job import LocalJob
from mlenv.launch.processes.output import write_all
from mlenv.launch.processes.rank import Rank
from mlenv.launch.processes.rank_processes import RankProcesses
from mlenv.launch.processes.supervision import Supervision


@dataclass(frozen=True)
class Supervisor:
    """The role of the supervisor. Its stdin brings `orders`, and its output is the ranks'."""

    job: LocalJob
    folder: Folder
    # Descriptors, or -1 for none.
    outcome_pipe: int = -1
    ranks_input: int = -1
    listener: int = -1  # the store's socket, for the first rank of `spawn()`
    # What the zygote has found.
    why_not_fork: str = ""
    problem: str = ""  # why no rank can be started

    @property
    def descriptors(self) -> tuple[int, int, int]:
        return self.outcome_pipe, self.ranks_input, self.listener

    def with_descriptors(self, descriptors: Sequence[int]) -> Supervisor:
        listener = descriptors[2] if len(descriptors) > 2 else -1
        return replace(
            self, outcome_pipe=descriptors[0], ranks_input=descriptors[1], listener=listener
        )

    def run(self) -> Rank | None:
        system.hold_signals(True)
        if self.problem:
            self._report(Outcome([], [], self.problem))
            return None
        job = self.job
        if self.why_not_fork:
            debug("the ranks are not forked, since %s", self.why_not_fork)
            job = replace(job, start_method="spawn")
        self._prepare_to_fork(job)

        loop = EventLoop()
        ranks = RankProcesses(loop, are_programs=job.is_program)
        output = JobOutput(job)
        try:
            for index in range(len(job.ranks)):
                rank = Rank(job, self.folder, index, self.listener if index == 0 else -1)
                child = self._start(rank, output)
                if child is None:
                    return rank  # this process is that rank
                ranks.add(index, child)
        except Exception:
            ranks.kill_all()
            raise

        # Only from here on are there threads, which a fork would not take along.
        if self.why_not_fork and job.preload and job.preload.required:  # `--preload` was in vain
            output.say(f"{self.why_not_fork}, so each rank is a fresh interpreter.")
        self._supervise(Supervision(job, self.folder, loop, ranks, output))
        return None

    def _prepare_to_fork(self, job: LocalJob) -> None:
        if system.IS_POSIX:
            signal.signal(signal.SIGCHLD, signal.SIG_DFL)  # the zygote ignores it
            system.reset_signal_handlers()  # or a new rank would seem to have handlers of its own
            starting.close_in_forks(self.outcome_pipe)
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
        stdin = os.dup(self.ranks_input) if has_input else os.open(os.devnull, os.O_RDONLY)
        stdout, stderr = output.open(rank.index, may_prompt=has_input or rank.index == 0)
        streams = starting.Streams(stdin, stdout, stderr)
        child: starting.Child | None
        if job.start_method == "spawn":
            environ = job.ranks[rank.index].environ
            child = starting.start_fresh(
                rank, streams, keep=[rank.listener], environ=environ, directory=self.folder.path
            )
        else:
            child = starting.fork(streams, keep=[rank.listener])
        if child is not None:
            system.close_all({*streams, rank.listener})
            debug("started local rank %d by %s, pid %d", rank.index, job.start_method, child.pid)
        return child

    def _has_input(self, index: int) -> bool:
        """A terminal is every rank's, for a debugger. Other input would be split between them."""
        if self.ranks_input < 0:
            return False
        return index == 0 or os.isatty(self.ranks_input)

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
        if self.outcome_pipe < 0:
            self.folder.put(OUTCOME, None, outcome)
        else:
            with contextlib.suppress(BrokenPipeError):
                write_all(self.outcome_pipe, pickle.dumps(outcome))

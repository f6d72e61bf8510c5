"""`mlenv run`: meets the other nodes, starts this node's ranks, and restarts them."""

from __future__ import annotations

import contextlib
import dataclasses
import enum
import functools
import os
import signal
import socket

from mlenv.core.log import debug
from mlenv.errors import MlenvError, RendezvousError
from mlenv.launch.attempts import (
    Interrupted,
    NodeReport,
    Nodes,
    RankControls,
    RestartCounts,
    Verdict,
    exit_status,
    is_failure,
)
from mlenv.launch.flags import BadValue, Flags
from mlenv.launch.launcher_signals import LauncherSignals
from mlenv.launch.one_node import OneNode
from mlenv.launch.placement import Alone, Several
from mlenv.launch.plan import Plan
from mlenv.launch.processes import system, zygote
from mlenv.launch.processes.caller import launch
from mlenv.launch.processes.console import Console
from mlenv.launch.processes.failure import Failure, Reason
from mlenv.launch.processes.folder import CANNOT_MEET, FAILING, new_folder
from mlenv.launch.processes.layout import Layout
from mlenv.launch.processes.local_job import LocalJob

# These end the command with a status of their own, and no traceback.
_EXPECTED_ERRORS = (MlenvError, BrokenPipeError, KeyboardInterrupt)


def run(flags: Flags, words: list[str]) -> int:
    """Run a job's part on this node, and return the command's exit status."""
    system.occupy_standard_descriptors()
    console = Console()
    signals = LauncherSignals(console)
    signals.listen_for_warnings()
    try:
        plan = Plan(flags, words)
    except _EXPECTED_ERRORS as error:
        return _status_after(error, console)

    debug("this node has %d rank(s), started by %s", plan.rank_count, plan.start_method)
    try:
        if plan.start_method != "spawn":  # it imports torch while the nodes meet
            zygote.warm_up(plan.environ, plan.preload, fork=plan.start_method == "fork")
        signals.listen_for_the_rest()
        status = _Agent(plan, _find_nodes(plan, signals), console, signals).run()
    except _EXPECTED_ERRORS as error:
        status = _status_after(error, console)
    if isinstance(plan.placement, Several):
        # A thread may still wait for a lost store, and would abort the interpreter's exit.
        zygote.end_all()
        os._exit(status)
    return status


def _status_after(error: BaseException, console: Console) -> int:
    if isinstance(error, BrokenPipeError):
        return 128 + getattr(signal, "SIGPIPE", 13)  # Windows has none
    if isinstance(error, KeyboardInterrupt):
        return 128 + signal.SIGINT
    console.say(str(error))
    return 2 if isinstance(error, BadValue) else 1


def _find_nodes(plan: Plan, signals: LauncherSignals) -> Nodes:
    if isinstance(plan.placement, Alone):
        return OneNode(plan.placement, plan.rank_count, plan.max_restarts)
    # For this process only. Torch would print a stack for a connection that is lost.
    os.environ.setdefault("TORCH_CPP_LOG_LEVEL", "ERROR")
    from mlenv.launch.nodes.one_job import NodeCommand
    from mlenv.launch.nodes.several import SeveralNodes  # which loads torch

    return SeveralNodes(
        plan.placement,
        NodeCommand.of(plan.given_command, is_count_given=plan.is_node_count_given),
        signals,
        ranks=plan.rank_count,
        max_restarts=plan.max_restarts,
        exit_barrier_timeout=plan.exit_barrier_timeout,
    )


class _Stage(enum.Enum):
    MEETING = "waits for an attempt to begin"
    RUNNING = "runs its ranks"
    CONCLUDING = "waits for the other nodes' ranks to end"
    LEAVING = "leaves"


class _Agent:
    """One node's life. Each stage has a method, which returns the next stage."""

    # Of the present attempt.
    _layout: Layout
    _counts: RestartCounts
    _report: NodeReport

    def __init__(
        self, plan: Plan, nodes: Nodes, console: Console, signals: LauncherSignals
    ) -> None:
        self._plan = plan
        self._nodes = nodes
        self._console = console
        self._signals = signals
        self._ranks_store = contextlib.ExitStack()
        self._restarts_for: Failure | None = None
        self._status = 0
        self._error = ""  # with which this node ends

    def run(self) -> int:
        stage = _Stage.MEETING
        try:
            while stage is not _Stage.LEAVING:
                debug("this node %s", stage.value)
                if stage is _Stage.MEETING:
                    stage = self._meet()
                elif stage is _Stage.RUNNING:
                    stage = self._run_ranks()
                elif stage is _Stage.CONCLUDING:
                    stage = self._conclude()
        except MlenvError as error:
            self._error = str(error)
            raise
        finally:
            debug("this node %s", _Stage.LEAVING.value)
            self._signals.ignore_all()
            self._ranks_store.close()
            self._nodes.leave(self._error)
        return self._status

    def _meet(self) -> _Stage:
        try:
            self._layout, self._counts = self._nodes.meet()
        except Interrupted:
            return self._leave_with(128 + self._signals.ending[0])
        except RendezvousError as error:
            if self._restarts_for is None:
                raise
            self._error = str(error)
            self._console.say(f"cannot restart. {error}")
            return self._leave_with(exit_status(self._restarts_for))
        return _Stage.RUNNING

    def _run_ranks(self) -> _Stage:
        held = self._signals.begin_attempt()
        if self._signals.ending:
            return self._leave_with(128 + self._signals.ending[0])
        has_input = self._layout.node_rank == 0 or os.isatty(0)
        stdout = functools.partial(self._console.write, 1)
        stderr = functools.partial(self._console.write, 2)
        self._ranks_store.enter_context(self._plan.serve_store(self._layout))
        with new_folder() as folder:
            job = self._plan.job(self._layout, self._counts, folder, held)
            with launch(folder, job, stdin=0 if has_input else -1) as running:
                controls = RankControls(
                    is_failing=functools.partial(folder.has, FAILING),
                    call_off=functools.partial(folder.mark, CANNOT_MEET),
                    end=running.end_the_ranks,
                )
                with self._signals.passed_to(running.pass_on), self._nodes.watch(controls):
                    outcome = running.wait(stdout, stderr)
        self._console.status |= outcome.has_lost_output
        cause = self._explain(outcome.failures[0], job) if outcome.failures else None
        if cause and self._has_died_of_warning(outcome.failures[0]) and not self._counts.restarts:
            self._signals.ending.append(-outcome.failures[0].status)  # the script has no handler
        self._report = NodeReport(cause, bool(outcome.unfinished), outcome.ran_to_end)
        return _Stage.CONCLUDING

    def _conclude(self) -> _Stage:
        verdict = self._nodes.conclude(self._report)
        self._ranks_store.close()  # only now, since other nodes' ranks use it
        if self._signals.ending:
            return self._leave_after_signal(verdict)
        if verdict.cause is None or verdict.next_counts is None:
            return self._leave_after(verdict)

        cause = self._restarts_for = verdict.cause
        if is_failure(cause):
            _, failures, max_restarts = verdict.next_counts
            self._console.say(f"restart {failures} of {max_restarts}: {_in_full(cause)}")
        else:
            self._console.say(f"restarting the ranks, since {cause.text}.")
        return _Stage.MEETING

    def _leave_after(self, verdict: Verdict) -> _Stage:
        cause = verdict.cause
        if cause and cause.text not in verdict.remark:
            is_spent = is_failure(cause) and self._counts.failures >= self._counts.max_restarts > 0
            self._console.say(
                f"no restart is left: {_in_full(cause)}" if is_spent else _in_full(cause)
            )
        if verdict.remark:
            self._console.say(verdict.remark)
        return self._leave_with(exit_status(cause) if cause else self._console.status)

    def _leave_after_signal(self, verdict: Verdict) -> _Stage:
        """Status 0 means that the ranks have stopped as they were asked to."""
        has_failed = verdict.cause is not None and is_failure(verdict.cause)
        cause = verdict.cause if has_failed else self._report.cause
        if cause is None and verdict.cause and self._report.was_cut_short:
            return self._leave_with(128 + self._signals.ending[0])
        if cause:
            self._console.say(_in_full(cause))
        return self._leave_with(exit_status(cause) if cause else self._console.status)

    def _leave_with(self, status: int) -> _Stage:
        self._status = status
        return _Stage.LEAVING

    def _explain(self, failure: Failure, job: LocalJob) -> Failure:
        """Return a rank's failure as the other nodes need it: they know no local numbers."""
        assert failure.index is not None
        rank = self._layout.ranks[failure.index]
        place = f" on {socket.gethostname()}" if len(self._layout.sizes) > 1 else ""
        text = failure.text or f"rank {rank}{place} {failure.ending()}"
        reason = self._reason_for(failure)
        if reason is Reason.EARLY_WARNING:
            text += " before it had a handler"
        is_hidden = job.ranks[failure.index].prefixes[1] is None
        traceback = failure.traceback if is_hidden else ""
        return dataclasses.replace(failure, reason=reason, text=text, traceback=traceback)

    def _reason_for(self, failure: Failure) -> Reason:
        if failure.reason is Reason.STALL:
            return Reason.STALL
        if failure.is_consequence or (self._signals.ending and not failure.is_crash):
            return Reason.CONSEQUENCE
        # A scheduler warns every process, and may catch ranks that we have only just started again.
        if self._has_died_of_warning(failure) and self._counts.restarts:
            return Reason.EARLY_WARNING
        return Reason.FAILURE

    def _has_died_of_warning(self, failure: Failure) -> bool:
        return -failure.status in self._signals.fresh_warnings


def _in_full(cause: Failure) -> str:
    return f"{cause.text}\n{cause.traceback}".rstrip()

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
from mlenv.core.wording import name_ranks
from mlenv.errors import MlenvError, RendezvousError, short_path
from mlenv.launch.attempts import (
    Attempt,
    Interrupted,
    JobOver,
    NodeReport,
    Nodes,
    RankControls,
    Verdict,
    exit_status,
    is_failure,
    main_cause,
)
from mlenv.launch.env_files import lines_after_failure
from mlenv.launch.flags import BadValue, Flags
from mlenv.launch.launcher_signals import LauncherSignals
from mlenv.launch.one_node import OneNode
from mlenv.launch.oversight import Oversight
from mlenv.launch.placement import Alone, Several
from mlenv.launch.plan import Plan
from mlenv.launch.processes import system, zygote
from mlenv.launch.processes.caller import launch
from mlenv.launch.processes.console import Console
from mlenv.launch.processes.failure import Failure, Outcome, Reason
from mlenv.launch.processes.folder import CANNOT_MEET, FAILING, Folder, new_folder
from mlenv.launch.processes.local_job import LocalJob
from mlenv.launch.record import Record
from mlenv.launch.record.history import Ending, Result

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
        if system.CAN_FORK_SAFELY:  # now, while this process has neither a thread nor torch
            zygote.warm_up(plan.zygotes_environ, plan.preload, fork=plan.preload is None)
        signals.listen_for_the_rest()
        status = _Agent(plan, _find_nodes(plan, console, signals), console, signals).run()
    except _EXPECTED_ERRORS as error:
        status = _status_after(error, console)
    if isinstance(plan.placement, Several):
        # A thread may still wait for a lost store, and would abort the interpreter's exit.
        zygote.end_all()
        os._exit(status)
    return status


def _status_after(error: BaseException, console: Console) -> int:
    ending = _ending_by_error(error)
    if ending.remark:
        console.say(ending.remark)
    return ending.status


def _ending_by_error(error: BaseException) -> Ending:
    if isinstance(error, BrokenPipeError):
        return Ending(Result.STOPPED, 128 + getattr(signal, "SIGPIPE", 13))  # Windows has none
    if isinstance(error, KeyboardInterrupt):
        return Ending(Result.STOPPED, 128 + signal.SIGINT)
    status = 2 if isinstance(error, BadValue) else 1
    return Ending(Result.FAILED, status, remark=str(error), is_own_news=True)


def _find_nodes(plan: Plan, console: Console, signals: LauncherSignals) -> Nodes:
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
        console.say,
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

    # Each is set by one stage for those after it.
    _attempt: Attempt
    _report: NodeReport
    _ending: Ending

    def __init__(
        self, plan: Plan, nodes: Nodes, console: Console, signals: LauncherSignals
    ) -> None:
        self._plan = plan
        self._nodes = nodes
        self._console = console
        self._signals = signals
        self._record = Record(nodes, console, plan.output.directory)
        self._ranks_store = contextlib.ExitStack()
        self._restarts_for: Failure | None = None
        self._about_dotenv: list[str] = []  # what to tell if the job fails
        self._error = ""  # with which this node ends, for the other nodes to know

    def run(self) -> int:
        try:
            self._go_through_stages()
            self._signals.ignore_all()
            if self._ending.result is Result.FAILED:
                for line in self._about_dotenv:
                    self._console.say(line)
            self._record.job_ended(self._ending)  # before a wait for other nodes can be cut short
        finally:
            debug("this node %s", _Stage.LEAVING.value)
            self._ranks_store.close()
            self._nodes.leave(self._error)
        return self._ending.status or self._console.status

    def _go_through_stages(self) -> None:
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
        except _EXPECTED_ERRORS as error:
            self._ending = _ending_by_error(error)
            self._error = self._ending.remark

    def _meet(self) -> _Stage:
        try:
            self._attempt = self._nodes.meet()
        except Interrupted:
            return self._leave(self._ending_by_signal())
        except JobOver as over:
            return self._leave(self._ending_by_verdict(over.verdict))
        except RendezvousError as error:
            if self._restarts_for is None:
                raise
            self._error = str(error)
            status = exit_status(self._restarts_for)
            result = Result.FAILED if is_failure(self._restarts_for) else Result.STOPPED
            return self._leave(Ending(result, status, remark=f"cannot restart. {error}"))
        return _Stage.RUNNING

    def _run_ranks(self) -> _Stage:
        held = self._signals.begin_attempt()
        if self._signals.ending:
            return self._leave(self._ending_by_signal())
        layout = self._attempt.layout
        debug("attempt %d has %s here", self._attempt.number, name_ranks(layout.ranks))
        with new_folder() as folder:
            job = self._plan.job(self._attempt, folder, held)
            setups = zip(layout.ranks, job.ranks, strict=True)
            logs = {rank: setup.log for rank, setup in setups if setup.log}
            self._record.attempt_began(self._attempt, logs)
            outcome, oversight = self._wait_for_ranks(job, folder)
            stacks = {rank: folder.stack(index) for index, rank in enumerate(layout.ranks)}
        self._record.ranks_ended(stacks, oversight.first_progress)
        if outcome.failures and not self._signals.ending:
            self._about_dotenv = lines_after_failure(
                job.ranks[outcome.failures[0].index or 0].environ
            )
        if outcome.has_lost_output:
            self._console.status = 1
        failures = [self._described(failure, job) for failure in outcome.failures]
        first = main_cause([*failures, oversight.stall])
        cause = self._in_view_of_signals(first) if first else None
        if cause and self._has_died_of_warning_signal(cause) and self._attempt.number == 1:
            self._signals.ending.append(-cause.status)  # the script has no handler
        self._report = NodeReport(
            cause, bool(outcome.unfinished), outcome.ran_to_end, outcome.stop_reason, outcome.notes
        )
        return _Stage.CONCLUDING

    def _wait_for_ranks(self, job: LocalJob, folder: Folder) -> tuple[Outcome, Oversight]:
        has_input = self._attempt.layout.node_rank == 0 or os.isatty(0)
        stdout = functools.partial(self._console.write, 1)
        stderr = functools.partial(self._console.write, 2)
        with launch(folder, job, stdin=0 if has_input else -1) as running:
            # After the ranks, since the zygote may now take the time to import torch.
            store = self._plan.serve_store(self._attempt.layout, job, self._console.say)
            self._ranks_store.enter_context(store)
            oversight = Oversight(
                self._attempt, job, folder, running, self._nodes, self._console.say
            )
            controls = RankControls(
                is_failing=functools.partial(folder.has, FAILING),
                call_off=functools.partial(folder.mark, CANNOT_MEET),
                end=running.end_the_ranks,
                end_at_limit=oversight.end_at_limit,
                statuses=oversight.statuses,
            )
            with (
                self._signals.passed_to(running.pass_on),
                self._nodes.follow_others(controls),
                oversight.watching(),
            ):
                return running.wait(stdout, stderr), oversight

    def _conclude(self) -> _Stage:
        verdict = self._nodes.conclude(self._report)
        self._ranks_store.close()  # only now, since other nodes' ranks use it
        if self._signals.ending:
            return self._end_job(verdict, self._ending_after_signal(verdict))
        if verdict.cause is None or verdict.next_counts is None:
            return self._end_job(verdict, self._ending_by_verdict(verdict))

        result = Result.FAILED if is_failure(verdict.cause) else Result.RESTARTED
        self._record.attempt_ended(verdict, result, verdict.cause.text)
        self._record.restarting(verdict)
        self._restarts_for = verdict.cause
        return _Stage.MEETING

    def _end_job(self, verdict: Verdict, ending: Ending) -> _Stage:
        cause = ""
        if ending.result is Result.STOPPED:
            cause = self._why_stopped(verdict)
        elif ending.cause:
            cause = ending.cause.text
            if ending.is_own_news:
                verdict = Verdict(ending.cause, host=socket.gethostname())
        self._record.attempt_ended(verdict, ending.result, cause)
        return self._leave(ending)

    def _leave(self, ending: Ending) -> _Stage:
        self._ending = ending
        return _Stage.LEAVING

    # How this node ends

    def _ending_by_signal(self) -> Ending:
        return Ending(Result.STOPPED, 128 + self._signals.ending[0])

    def _ending_by_verdict(self, verdict: Verdict) -> Ending:
        cause = verdict.cause
        if cause:
            result = Result.FAILED if is_failure(cause) else Result.STOPPED
            return Ending(result, exit_status(cause), cause, verdict.remark)
        if verdict.remark:
            return Ending(Result.LEFT, self._console.status, remark=verdict.remark)
        result = Result.STOPPED if verdict.stop_reason else Result.FINISHED
        return Ending(result, self._console.status)

    def _ending_after_signal(self, verdict: Verdict) -> Ending:
        """Go by how the ranks have ended. Status 0 means that they stopped as they were asked."""
        report = self._report
        has_job_failed = verdict.cause is not None and is_failure(verdict.cause)
        cause = verdict.cause if has_job_failed else report.cause
        if cause is None:
            if verdict.cause and report.was_cut_short:
                return self._ending_by_signal()
            has_finished = report.ran_to_end and verdict.cause is None
            return Ending(Result.FINISHED if has_finished else Result.STOPPED, self._console.status)
        status = exit_status(cause)
        if cause.is_consequence or status - 128 in self._signals.ending:
            return Ending(Result.STOPPED, status, cause)
        return Ending(Result.FAILED, status, cause, is_own_news=not has_job_failed)

    def _why_stopped(self, verdict: Verdict) -> str:
        if verdict.stop_reason:
            return f"stopped for {verdict.stop_reason}"
        if self._signals.ending:
            return f"stopped for {system.signal_name(self._signals.ending[0])}"
        return f"stopped, since {verdict.cause.text}" if verdict.cause else "stopped"

    # Why ranks have failed

    def _described(self, failure: Failure, job: LocalJob) -> Failure:
        """Return a rank's failure as the other nodes need it: they know no local numbers."""
        assert failure.index is not None
        if failure.reason is Reason.STALL:
            return failure  # it tells of other ranks than the one that has left
        layout = self._attempt.layout
        rank = layout.ranks[failure.index]
        setup = job.ranks[failure.index]
        host = f" on {socket.gethostname()}" if len(layout.sizes) > 1 else ""
        text = f"rank {rank}{host} {failure.ending()}"
        if failure.place:
            text = f"{text.rstrip('.:')}, at {failure.place}."

        # The traceback is for the end, unless no other rank can have printed after it.
        if failure.summary:
            is_hidden = setup.prefixes[1] is None
            is_in_sight = not is_hidden and sum(layout.sizes) == 1
        else:
            is_in_sight = setup.log is not None
            if failure.traceback and setup.log:
                text += f" Its stack is in {short_path(setup.log)}."
        traceback = "" if is_in_sight else failure.traceback
        return dataclasses.replace(failure, text=text, traceback=traceback, ranks_at_fault=[rank])

    def _in_view_of_signals(self, failure: Failure) -> Failure:
        """Correct a rank's own account by the signals that this node has had."""
        if self._signals.ending and not failure.is_crash:
            return dataclasses.replace(failure, reason=Reason.CONSEQUENCE)
        # A scheduler warns every process, and may catch ranks that we have only just started again.
        if self._has_died_of_warning_signal(failure) and self._attempt.number > 1:
            text = f"{failure.text} before it had a handler"
            return dataclasses.replace(failure, reason=Reason.EARLY_WARNING, text=text)
        return failure

    def _has_died_of_warning_signal(self, failure: Failure) -> bool:
        return failure.killed_by in self._signals.fresh_warnings

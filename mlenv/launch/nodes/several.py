"""The agent's side of a job on several nodes: what it waits for, and for how long."""

from __future__ import annotations

import contextlib
import os
import shlex
import socket
import threading
import time
from collections.abc import Callable, Iterator

from mlenv.core.threads import start_thread
from mlenv.core.waiting import poll
from mlenv.errors import ConfigError, MlenvError, RendezvousError, warn
from mlenv.job.status import Status
from mlenv.launch.attempts import (
    Attempt,
    Interrupted,
    JobOver,
    NodeReport,
    RankControls,
    Verdict,
    judge,
    main_cause,
    node_failure,
)
from mlenv.launch.launcher_signals import LauncherSignals
from mlenv.launch.nodes import events
from mlenv.launch.nodes.attempt_state import AttemptState
from mlenv.launch.nodes.events import NodeProfile
from mlenv.launch.nodes.heartbeats import listen_for_probes
from mlenv.launch.nodes.job_state import JobPhase, JobState
from mlenv.launch.nodes.meeting import Meeting
from mlenv.launch.nodes.node_store import NodeStore
from mlenv.launch.nodes.one_job import NodeCommand
from mlenv.launch.nodes.participant import Participant
from mlenv.launch.nodes.ranks_network import RanksNetwork
from mlenv.launch.nodes.surveys import Surveys
from mlenv.launch.placement import Several
from mlenv.launch.processes import system
from mlenv.launch.processes.failure import Failure, Reason
from mlenv.launch.processes.layout import new_run_id

_TICK = 0.02
_FOLLOW_INTERVAL = 0.1
_TIME_IN_SILENCE = 30.0
_TIME_FOR_LAST_WORDS = 5.0


class SeveralNodes:
    """Implements `Nodes`. It posts this node's events, and waits until the job's state answers."""

    _attempt: AttemptState  # the last that this node has begun
    _surveys: Surveys  # of that one

    def __init__(
        self,
        placement: Several,
        command: NodeCommand,
        signals: LauncherSignals,
        say: Callable[[str], None],
        *,
        ranks: int,
        max_restarts: int,
        exit_barrier_timeout: float,
    ) -> None:
        self._placement = placement
        self._command = command
        self._signals = signals
        self._say = say
        self._ranks = ranks
        self._max_restarts = max_restarts
        self._exit_barrier_timeout = exit_barrier_timeout

        self._id = os.urandom(6).hex()
        self._network = RanksNetwork(self._id, placement.host)
        self._probe_listener: socket.socket | None = None
        self._confirmed: AttemptState | None = None
        self._has_run = False
        self._refusal = ""
        self._has_store_failed = False
        self._has_stopped_waiting = False

        self._store = NodeStore(placement)
        self._meeting = Meeting(placement, command)
        self._participant = Participant(
            self._id, placement, self._store, self._meeting, signals, self._describe_self
        )
        self._participant.start()

    def _describe_self(self) -> NodeProfile:
        place = self._placement
        store = self._store
        host = socket.gethostname()
        probe_address = store.address or self._network.trial.place[0]  # a file gives no route
        self._probe_listener = self._probe_listener or listen_for_probes(probe_address)
        return NodeProfile(
            id=self._id,
            host=host,
            ranks=self._ranks,
            number=place.number,
            serves_store=store.is_host,
            address=store.address,
            master_addr=self._address_as_master(),
            probe_address=probe_address,
            probe_port=self._probe_listener.getsockname()[1] if self._probe_listener else 0,
            trial_address=self._network.trial.place[0],
            trial_port=self._network.trial.place[1],
            min_nodes=place.min_nodes,
            max_nodes=place.max_nodes,
            max_restarts=self._max_restarts,
            can_be_replaced=place.can_replace_a_node,
            given_id=place.run_id or "",
            run_id=place.run_id or new_run_id(),
            is_count_given=self._command.is_count_given,
            command_digest=self._command.digest(),
            script=self._command.script,
            script_digest=self._command.script_digest(),
        )

    def _address_as_master(self) -> str:
        """Return where the ranks would find this node as node 0; empty for the store's host."""
        if self._placement.local_addr:
            return self._placement.local_addr
        if self._store.is_near:
            return ""
        return self._store.address or socket.gethostname()

    def _ticks(self) -> Iterator[float]:
        """Yield the seconds waited so far, again and again. Raise once the store has failed.

        A `Deadline` would go on while the job is suspended, so the seconds are counted instead.
        """
        participant = self._participant
        patience = self._placement.read_timeout
        waited = 0.0
        last_answer = 0.0
        steps = participant.steps
        while True:
            error = participant.error  # read first, so that the caller sees the last events
            yield waited
            if participant.steps != steps:
                steps = participant.steps
                last_answer = waited
            if error is None and waited - last_answer > patience:
                error = RendezvousError(self._store.why_gone(f"no answer for {patience:g} s"))
            if error:
                self._has_store_failed = True
                raise error
            time.sleep(_TICK)
            waited += _TICK

    # Meeting

    def meet(self) -> Attempt:
        self._participant.may_join = True
        try:
            attempt = self._wait_for_attempt()
        except RendezvousError as error:
            if self._has_run or self._participant.state.why_closed:
                raise
            raise RendezvousError(f"{error}\n{self._placement.explanation}".strip()) from None
        state = self._participant.state
        layout = self._network.layout(attempt, state.run_id)
        number = layout.node_rank
        place = self._placement
        if place.number not in (None, number) and not (place.is_elastic or self._has_run):
            warn(f"this is node {number}, not {place.number}: the numbers given are not unique.")
        self._attempt = attempt
        self._surveys = Surveys(self._id, attempt, self._participant)
        self._has_run = True
        hosts = [member.host for member in attempt.members.values()]
        return Attempt(layout, attempt.counts, hosts, state.began, attempt.left_out)

    def _wait_for_attempt(self) -> AttemptState:
        """Confirm each proposal that has this node in it, until one of them begins."""
        ticks = self._ticks()
        waiting_since = 0.0  # a spare's time does not run while the job does
        has_said = False
        while True:
            now = next(ticks)
            if self._signals.ending:
                raise Interrupted
            with self._participant.lock:
                state = self._participant.state
                attempt = state.attempt if self._is_member_of_live_attempt(state) else None
                if attempt and attempt.has_begun:
                    self._participant.may_join = False
                    return attempt
                others = state.attempt_without(self._id)
                if others is None:
                    self._raise_if_cannot_join(state, now - waiting_since)
                elif others.verdict:
                    raise JobOver(others.verdict)
                else:
                    waiting_since = now
                # A newcomer for which the ranks are being ended is no spare.
                is_spare = others is not None and not others.is_disturbed
                has_said = has_said or self._is_named_in_record(others)
            if attempt and attempt is not self._confirmed:
                self._confirmed = attempt
                self._participant.post(self._network.prepare(attempt))
            if not has_said and (is_spare or now - waiting_since > _TIME_IN_SILENCE):
                has_said = True
                self._say(self._what_is_awaited(is_spare))

    def _is_named_in_record(self, attempt: AttemptState | None) -> bool:
        """Tell whether this node's log already says that `attempt` leaves it out."""
        is_left_out = attempt is not None and socket.gethostname() in attempt.left_out
        return is_left_out and self._placement.is_started_together

    def _what_is_awaited(self, is_spare: bool) -> str:
        place = self._placement
        if is_spare:
            return f"the job runs without {socket.gethostname()}, which waits as a spare."
        return f"waiting for the other nodes at {place.where}. {place.explanation}".strip()

    def _is_member_of_live_attempt(self, state: JobState) -> bool:
        is_live = state.phase in (JobPhase.CONFIRMING, JobPhase.RUNNING)
        return is_live and state.attempt is not None and state.attempt.is_running(self._id)

    def _raise_if_cannot_join(self, state: JobState, waited: float) -> None:
        """Raise if this node is refused, the job is closed, or the time is up."""
        place = self._placement
        if not self._participant.is_connected:
            if waited > place.join_timeout:
                raise RendezvousError(
                    f"Gave up after {place.join_timeout:g} s: nothing answers at {place.where} "
                    f"({self._store.problem}). Start mlenv run on that node, and check the address."
                )
            return
        me = state.nodes.get(self._id)
        if me and me.refusal:
            self._refusal = me.refusal
            if self._command.is_count_given:
                raise ConfigError(me.refusal)
            raise ConfigError(f"{me.refusal} This node runs: {shlex.join(self._command.words)}")
        if state.why_closed:
            raise RendezvousError(state.why_closed)
        overtime = waited - place.join_timeout
        if overtime > 0 and not self._is_about_to_begin(state, overtime):
            raise RendezvousError(
                f"Gave up after {place.join_timeout:g} s of waiting for the nodes at "
                f"{place.where}. {self._meeting.what_is_lacking(state)}. Check that mlenv run has "
                "started on each, with the same flags."
            )

    def _is_about_to_begin(self, state: JobState, overtime: float) -> bool:
        """Enough nodes that came in time still get their last call, and time to confirm."""
        has_enough = len(self._meeting.choose_members(state)) >= self._placement.min_nodes
        is_in_time = overtime < self._placement.last_call + self._placement.read_timeout
        return has_enough and is_in_time and state.phase is not JobPhase.RUNNING

    # Running

    @contextlib.contextmanager
    def follow_others(self, ranks: RankControls) -> Iterator[None]:
        attempt = self._attempt
        is_over = threading.Event()

        def run() -> None:
            while not is_over.wait(_FOLLOW_INTERVAL):
                if ranks.is_failing():
                    # If a signal to every process has killed the rank, that must be told first.
                    if not is_over.wait(system.SAME_SIGNAL_SECONDS):
                        self._participant.post(events.Failing(self._id, attempt.id))
                    return
                with self._participant.lock:
                    must_end = attempt.must_end(self._id)
                    has_lost_ranks = attempt.has_lost_ranks
                if attempt.stall:
                    ranks.end_at_limit(attempt.stall)
                    return
                if must_end:
                    ranks.end(attempt.membership_change is not None)
                    return
                self._surveys.answer_if_asked(ranks.statuses)
                if has_lost_ranks:
                    ranks.call_off()

        thread = start_thread("follower", run, "this node's ranks outlast a failure on another")
        try:
            yield
        finally:
            is_over.set()
            thread.join(_TIME_FOR_LAST_WORDS)

    def survey(self, unless_asked_within: float | None = None) -> list[Status] | None:
        return self._surveys.ask(unless_asked_within)

    def declare_stall(self, stall: Failure) -> None:
        self._participant.post(events.Stalled(self._id, self._attempt.id, stall))

    # Concluding

    def conclude(self, report: NodeReport) -> Verdict:
        attempt = self._attempt
        earlier_signals = len(self._signals.ending)
        self._participant.post(events.Ended(self._id, attempt.id, report))
        ticks = self._ticks()
        while True:
            try:
                waited = next(ticks)
            except MlenvError as error:
                return self._verdict_without_store(report, str(error))
            with self._participant.lock:
                if attempt.verdict:
                    return attempt.verdict
                if len(self._signals.ending) > earlier_signals:
                    return attempt.completed(Verdict(attempt.cause() or report.cause))
                if waited > self._patience() and not attempt.is_running(self._id):
                    return self._verdict_without_waiting()

    def _patience(self) -> float:
        """Return how long to wait for the other nodes' ranks. A restart is worth a longer wait."""
        may_restart = not (self._signals.ending or self._participant.state.why_closed)
        if self._attempt.is_disturbed and may_restart:
            return max(self._exit_barrier_timeout, self._placement.join_timeout)
        return self._exit_barrier_timeout

    def _verdict_without_waiting(self) -> Verdict:
        self._has_stopped_waiting = True
        attempt = self._attempt
        running = attempt.running()
        waited = f"waited {self._patience():g} s for {attempt.name(running)}"
        if not self._signals.ending:
            why = f"The mlenv run on {socket.gethostname()} has {waited}, and left."
            self._participant.post(events.Closed(why))
        cause = attempt.cause()
        if cause is None and set(running) <= set(self._participant.silent_members):
            cause = attempt.loss_of(running)
        remark = f"{waited}. To wait longer, raise --exit-barrier-timeout."
        return attempt.completed(Verdict(cause, remark=remark))

    def _verdict_without_store(self, report: NodeReport, why: str) -> Verdict:
        """Judge by what this node knows. No other can be heard, and nothing can restart."""
        attempt = self._attempt
        with self._participant.lock:
            server = attempt.running_store_node()
            causes = [cause for cause in (attempt.cause(), report.cause) if cause]
            if server and server != self._id:
                causes.append(attempt.loss_of([server]))
        if report.was_cut_short and not causes:
            causes.append(node_failure(Reason.CONSEQUENCE, "the ranks were ended for another node"))
        return attempt.completed(
            judge(attempt.membership_change or main_cause(causes), attempt.counts, why)
        )

    # The record

    def keeps_record(self) -> bool:
        with self._participant.lock:
            if self._participant.state.attempt_without(self._id):
                return False  # the job has gone on without this node
            return self._attempt.record_keeper() == self._id

    def speaks_for_itself(self) -> bool:
        """Under srun or mpirun all nodes' lines go to one place. Otherwise each has its own log."""
        is_on_its_own = self._has_store_failed or self._has_stopped_waiting
        return is_on_its_own or not self._placement.is_started_together

    # Leaving

    def leave(self, why: str) -> None:
        participant = self._participant
        participant.may_join = False
        if participant.is_connected and not self._has_store_failed:
            # The error for a refusal has this node's command in it, which may hold a secret.
            participant.post(events.Left(self._id, self._refusal or why))
            poll(lambda: participant.has_left or participant.error, _TIME_FOR_LAST_WORDS)
        if not self._store.is_host:
            return
        # The store goes with this process, so the others get time to read the last of it.
        if not participant.has_left:
            time.sleep(1 + participant.pause)
        elif participant.state.phase is JobPhase.OVER and not self._signals.ending:
            poll(self._is_last, self._placement.read_timeout)
        else:
            poll(self._is_last, 1 + participant.pause)

    def _is_last(self) -> bool:
        return not self._participant.state.nodes or self._participant.error is not None

"""From the ranks' start to their outcome: when they are ended, and how long each wait may take."""

from __future__ import annotations

import contextlib
import signal
import time
from collections.abc import Callable, Iterable

from mlenv.core.log import debug
from mlenv.core.waiting import Deadline, poll
from mlenv.core.wording import name_ranks
from mlenv.launch.processes import exit_notes, system
from mlenv.launch.processes.event_loop import EventLoop
from mlenv.launch.processes.evidence import Evidence
from mlenv.launch.processes.failure import Failure, Outcome, Reason, cause_first
from mlenv.launch.processes.folder import (
    CANNOT_MEET,
    EXIT_STATUS,
    FAILING,
    NEVER_STOPPED,
    SCRIPT_ENDED,
    Folder,
)
from mlenv.launch.processes.job_output import JobOutput
from mlenv.launch.processes.local_job import LocalJob
from mlenv.launch.processes.orders import END_AS_PLANNED, END_AT_LIMIT, Orders
from mlenv.launch.processes.rank_processes import RankProcesses

_TIME_FOR_CAUSE = 2.0  # how long a broken connection waits for the failure that explains it
_TIME_FOR_STATUS = 10.0  # and for the exit of a rank whose script has ended
_TIME_AT_LIMIT = 0.7  # in which each rank that can leaves its own stacks, and exits
_TIME_FOR_STACKS = 1.0
_TIME_FOR_LAST_LINES = 0.05  # of a stack, which is written a line at a time
_TIME_FOR_FUNCTIONS_CHILDREN = 10.0
_TIME_IN_SILENCE = 5.0  # a longer wait is announced
_TIME_TO_DIE = 10.0
_CHILDREN_CHECK_INTERVAL = 0.02
_NO_LIMIT = "To limit this wait, pass --shutdown-timeout."


class Supervision:
    """Takes one job's ranks through the steps of `run()`, and handles events while it waits."""

    def __init__(
        self,
        job: LocalJob,
        folder: Folder,
        loop: EventLoop,
        ranks: RankProcesses,
        output: JobOutput,
    ) -> None:
        self._job = job
        self._folder = folder
        self._loop = loop
        self._ranks = ranks
        self._output = output
        self._evidence = Evidence(job, folder, ranks)
        self._orders = Orders(loop, ranks, folder, self._evidence)
        self._failures: dict[int, Failure] = {}  # by index, of the ranks that have exited

    def run(self) -> Outcome:
        """Return once every rank has ended, and its output has gone out."""
        self._orders.listen(self._job.held_signals)
        self._output.start()
        self._ranks.reap_in_background(self._on_exit)

        self._wait_for_ranks(self._job.time_limit, or_until=self._must_end)

        if signal.SIGTERM in self._orders.signals and not self._failures:
            self._wait_for_shutdown()
            failures = self._known_failures()
            unfinished = []
        else:
            # After a failure, an order or the time limit. If all went well, no rank is left.
            self._wait_for_cause()
            failures = self._known_failures()  # now, since ending the others makes more
            unfinished = [] if self._failures else self._ranks.running
            self._gather_evidence(failures, unfinished)
            self._end_the_rest(failures, unfinished)
            self._wait_for_shutdown()

        if failures or unfinished:
            self._wait_for_children(list(filter(self._is_dead_shell, self._ranks.with_children)))
            self.kill_all()
        elif self._job.is_function:  # a script's children live on, as under `python`
            self._wait_for_children(self._ranks.with_children)
            self.kill_all()

        self._output.finish()
        return self._outcome(failures, unfinished)

    def kill_all(self) -> None:
        """Kill the ranks and all that they have started, and wait until they are gone."""
        self._ranks.kill_all()
        self._wait_for_ranks(_TIME_TO_DIE)

    # While the ranks run

    def _wait_for_ranks(
        self, seconds: float | None, or_until: Callable[[], bool] | None = None
    ) -> None:
        """Handle events until no rank runs, `or_until()` is true, or the time is up."""

        def is_over() -> bool:
            if not self._ranks.running:
                return True
            return or_until is not None and or_until()

        self._loop.run_until(is_over, seconds)

    def _on_exit(self, index: int, status: int, when: float) -> None:
        failure = exit_notes.failure_of(self._job, self._folder, index, status, when)
        if failure is not None:
            self._failures[index] = failure
            self._folder.mark(CANNOT_MEET)
        if failure is not None and failure.reason is Reason.STALL:
            self._evidence.save_workers_stack(index)  # before that is killed
        with contextlib.suppress(OSError):
            self._folder.put(EXIT_STATUS, index, status)
        kill_children = failure is not None and not self._is_dead_shell(index)
        self._ranks.remove(index, status, kill_children=kill_children)
        debug("local rank %d has exited with status %d", index, status)

    def _must_end(self) -> bool:
        if self._failures or self._orders.is_told_to_end:
            return True
        return signal.SIGTERM in self._orders.signals

    def _known_failures(self) -> list[Failure]:
        """Return those of the ranks that have exited, and of those that are on their way out."""
        noted = [exit_notes.noted_failure(self._folder, index) for index in self._ranks.running]
        return cause_first([*self._failures.values(), *filter(None, noted)])

    def _is_dead_shell(self, index: int) -> bool:
        """Tell whether a rank may be a shell that died of the signal on which its child saves."""
        if not self._job.is_program or index not in self._failures:
            return False
        return self._failures[index].killed_by in system.PASSED_ON

    # Ending them

    def _wait_for_cause(self) -> None:
        """Give the rank that has broken the others' connections the time to show its failure."""

        def is_explained() -> bool:
            return any(not failure.is_consequence for failure in self._known_failures())

        def is_none_leaving() -> bool:
            return not any(self._folder.has(SCRIPT_ENDED, index) for index in self._ranks.running)

        if self._orders.ending == END_AT_LIMIT:
            return
        if self._failures:
            self._wait_for_ranks(
                _TIME_FOR_CAUSE, or_until=lambda: is_explained() or self._orders.is_told_to_end
            )
        # Only its status tells whether a script has ended by `sys.exit(1)`.
        seconds = min(_TIME_FOR_STATUS, self._job.shutdown_timeout)
        self._wait_for_ranks(seconds, or_until=lambda: is_explained() or is_none_leaving())

    def _gather_evidence(self, failures: list[Failure], unfinished: list[int]) -> None:
        """Note where the ranks are. Unless a crash explains all, one may be holding up the rest."""
        if self._job.is_function and unfinished:
            self._collect_stacks()
        if not (failures or unfinished) or self._orders.ending == END_AS_PLANNED:
            return
        if any(failure.reason is Reason.STALL for failure in failures):
            self._wait_for_ranks(_TIME_AT_LIMIT)
        self._evidence.take_notes()
        if all(failure.reason in (Reason.STALL, Reason.CONSEQUENCE) for failure in failures):
            self._evidence.save_stacks()

    def _end_the_rest(self, failures: list[Failure], unfinished: list[int]) -> None:
        """Send SIGTERM to the ranks that have no other reason to end."""
        if self._orders.ending == END_AT_LIMIT:
            self.kill_all()
        if any(failure.killed_by in system.PASSED_ON for failure in failures):
            # That signal may have gone to every process.
            self._wait_for_ranks(system.SAME_SIGNAL_SECONDS, or_until=self._all_are_signalled)
        if failures and not self._is_left_to_sender():
            self._folder.mark(FAILING)
        if not self._all_are_signalled():
            self._ranks.send(signal.SIGTERM, self._ranks_to_terminate())
        if system.IS_POSIX:
            self._ranks.send(signal.SIGCONT)  # a stopped rank would not act on its signal

    def _collect_stacks(self) -> None:
        if system.STACK_SIGNAL:
            self._ranks.send(system.STACK_SIGNAL)
            poll(lambda: all(map(self._folder.stack, self._ranks.running)), _TIME_FOR_STACKS)
            time.sleep(_TIME_FOR_LAST_LINES)

    def _all_are_signalled(self) -> bool:
        """Tell whether every rank has had a signal that ends it."""
        ending: list[int] = [signal.SIGINT, signal.SIGTERM]
        for index, failure in self._failures.items():
            if self._is_dead_shell(index):
                ending.append(-failure.status)
        return any(map(self._orders.ranks_have_got, ending))

    def _ranks_to_terminate(self) -> list[int]:
        """Spare those that have failed by themselves, and may still be printing why."""
        failures = self._known_failures()
        causes = [failure for failure in failures if not failure.is_consequence]
        spared = {failure.index for failure in causes or failures}
        return [index for index in self._ranks.running if index not in spared]

    def _is_left_to_sender(self) -> bool:
        """Tell whether the ranks have as long as the sender of a SIGTERM gives them.

        One rank may die of that signal, or exit on it, while another saves. Only a crash means
        that the others may be waiting in vain.
        """
        if not self._job.waits_for_sender or not self._orders.ranks_have_got(signal.SIGTERM):
            return False
        if self._orders.is_told_to_end or self._orders.is_interrupted_twice:
            return False
        return not any(failure.is_crash for failure in self._failures.values())

    def _wait_for_shutdown(self) -> None:
        """Give the ranks the shutdown timeout, or the sender's time, and then kill them."""
        seconds = self._job.shutdown_timeout
        deadline = Deadline(seconds)
        self._wait_for_ranks(min(seconds / 2, _TIME_IN_SILENCE))
        if self._ranks.running and self._is_left_to_sender():
            awaited = self._name(self._ranks.running)
            self._output.say(f"waiting for {awaited} to end after SIGTERM. {_NO_LIMIT}")
            self._wait_for_ranks(None, or_until=lambda: not self._is_left_to_sender())
            deadline = Deadline(seconds)  # if ranks are left, it counts from the crash
        if not self._ranks.running:
            return

        if self._failures:
            self._folder.mark(FAILING)
        awaited = self._name(self._ranks.running)
        self._output.say(f"waiting up to {seconds:g} s for {awaited} to end.")
        self._wait_for_ranks(deadline.left())
        if self._ranks.running:
            self._output.say(
                f"killing {self._name(self._ranks.running)}, still running after {seconds:g} s. "
                "For more time, as for a checkpoint, raise --shutdown-timeout."
            )
            self.kill_all()

    # After they have ended

    def _wait_for_children(self, indices: list[int]) -> None:
        """Let what these ranks have left running finish: a function's, or a dead shell's."""
        job = self._job
        seconds = _TIME_FOR_FUNCTIONS_CHILDREN if job.is_function else job.shutdown_timeout
        deadline = Deadline(seconds)
        earlier_signals = len(self._orders.signals)

        def is_over() -> bool:
            awaited = self._with_children(indices)
            if not awaited or self._is_cut_short(earlier_signals):
                return True
            return deadline.left() < 0 and self._has_limit(awaited)

        if not self._loop.run_until(is_over, _TIME_IN_SILENCE, recheck=_CHILDREN_CHECK_INTERVAL):
            self._announce_children(self._with_children(indices), seconds)
            self._loop.run_until(is_over, recheck=_CHILDREN_CHECK_INTERVAL)

    def _with_children(self, indices: list[int]) -> list[int]:
        """Return those of the ranks whose children still run."""
        return list(filter(self._ranks.has_children_left, indices))

    def _has_limit(self, awaited: list[int]) -> bool:
        """Tell whether the wait for children is limited. Behind a dead shell is the real rank."""
        return not (self._is_left_to_sender() and any(map(self._is_dead_shell, awaited)))

    def _is_cut_short(self, earlier_signals: int) -> bool:
        """Tell whether a signal, after that many earlier ones, ends the wait for children."""
        if self._orders.is_interrupted_twice:
            return True
        later = self._orders.signals[earlier_signals:]
        return not self._failures and any(number in system.ENDING for number in later)

    def _announce_children(self, awaited: list[int], seconds: float) -> None:
        if not awaited:
            return
        children = f"processes that {self._name(awaited)} left running"
        if self._has_limit(awaited):
            self._output.say(f"waiting up to {seconds:g} s (--shutdown-timeout) for {children}.")
        else:
            self._output.say(f"waiting for {children} after SIGTERM. {_NO_LIMIT}")

    def _outcome(self, failures: list[Failure], unfinished: list[int]) -> Outcome:
        """Add what is known only once all ranks have ended, such as the failed ones' statuses."""
        count = len(self._job.ranks)
        after_exit = {failure.index: failure for failure in self._failures.values()}
        have_ended_well = not self._failures and not self._ranks.running
        were_never_stopped = all(self._folder.has(NEVER_STOPPED, index) for index in range(count))
        return Outcome(
            [after_exit.get(failure.index, failure) for failure in failures],
            unfinished,
            problem=self._survivors(),
            ran_to_end=have_ended_well and were_never_stopped,
            stop_reason=exit_notes.noted_stop_reason(self._folder, count),
            has_lost_output=self._output.is_incomplete,
            notes=self._evidence.notes,
        )

    def _survivors(self) -> str:
        """Return what to say of ranks that SIGKILL has not ended. New ones must not join them."""
        if not self._ranks.running or self._job.is_function:
            return ""
        return (
            f"SIGKILL has not ended {self._name(self._ranks.running)}, which may still hold a GPU. "
            "Look for a driver or a file system that hangs on this node."
        )

    def _name(self, indices: Iterable[int]) -> str:
        return name_ranks(int(self._job.ranks[index].environ["RANK"]) for index in indices)

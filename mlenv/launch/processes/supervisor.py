"""The parent of one job's ranks: passes on their signals and output, and sees that all of them end.

It is a process of its own so that it can still end them after the caller was killed.
"""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import gc
import os
import pickle
import queue
import select
import shutil
import signal
import threading
import time
from collections.abc import Callable, Iterable
from dataclasses import dataclass

from mlenv.core.threads import start_thread
from mlenv.core.waiting import poll
from mlenv.core.wording import name_ranks
from mlenv.launch.processes import exit_notes, python_private, starting, system
from mlenv.launch.processes.failure import Failure, Outcome, cause_first
from mlenv.launch.processes.folder import CANNOT_MEET, FAILING, RAN_TO_END, Folder
from mlenv.launch.processes.local_job import LocalJob
from mlenv.launch.processes.output import LogFiles, Relay, Screen, open_channel, write_all
from mlenv.launch.processes.rank import Rank

END_THE_RANKS = 0  # on the lifeline, where any other byte is a signal to pass on

# How long a rank's broken connection waits for the failure that caused it.
_TIME_FOR_CAUSE = 2.0
_TIME_FOR_STACKS = 1.0
_TIME_FOR_FUNCTIONS_CHILDREN = 10.0
_TIME_IN_SILENCE = 5.0
_TIME_TO_DIE = 10.0
_CALLERS_DELAY = 5.0  # in passing on a signal, on a busy machine
_SESSION_CHECK_INTERVAL = 0.5
_NO_LIMIT = "To limit this wait, pass --shutdown-timeout."


class _CallerIsGone(Exception):
    pass


@dataclass(frozen=True)
class Supervisor:
    """Its stdin is the lifeline, whose end means that the caller is gone."""

    job: LocalJob
    folder: Folder
    # Descriptors, or -1: for the outcome, for the ranks' input, and the store's socket.
    outcome: int
    stdin: int
    listener: int
    why_not_fork: str = ""
    problem: str = ""  # why no rank can be started

    @property
    def extra(self) -> tuple[int, int, int]:
        return self.outcome, self.stdin, self.listener

    def with_extra(self, descriptors: list[int]) -> Supervisor:
        outcome, stdin, listener = [*descriptors, -1][:3]
        return dataclasses.replace(self, outcome=outcome, stdin=stdin, listener=listener)

    def run(self) -> None:
        system.hold_signals(True)
        if system.IS_POSIX:
            signal.signal(signal.SIGCHLD, signal.SIG_DFL)
            starting.private.add(self.outcome)
        job = dataclasses.replace(self.job, start_method="spawn") if self.why_not_fork else self.job
        ranks = _Ranks(job, self.folder)
        try:
            if not self.problem:
                ranks.start(self.stdin, self.listener)
                if self.why_not_fork and job.preload and job.preload.required:  # in vain
                    ranks.say(f"{self.why_not_fork}, so each rank is a fresh interpreter.")
            self._report(Outcome([], [], self.problem) if self.problem else ranks.watch())
        except _CallerIsGone:
            ranks.kill_all()
            shutil.rmtree(self.folder.path, ignore_errors=True)
        except Exception:
            ranks.kill_all()
            raise

    def _report(self, outcome: Outcome) -> None:
        if self.outcome < 0:
            self.folder.put("outcome", None, outcome)
        else:
            with contextlib.suppress(BrokenPipeError):
                write_all(self.outcome, pickle.dumps(outcome))


def _waiting_orders() -> list[int]:
    """Return what the caller has sent by now."""
    is_readable = system.IS_POSIX and select.select([0], [], [], 0)[0]
    return list(os.read(0, 4096)) if is_readable else []


class _OwnSignals:
    """This process is signalled only by who signals every process, as Slurm does."""

    def __init__(self) -> None:
        self._received: dict[int, list[float]] = {number: [] for number in system.PASSED_ON}

    def drop_pending(self) -> None:
        """What has come by now may have come before the ranks existed."""
        for number in signal.sigpending() & set(system.PASSED_ON) if system.IS_POSIX else ():
            signal.sigwait([number])

    def listen(self) -> None:
        while system.IS_POSIX:
            self._received[signal.sigwait(system.PASSED_ON)].append(time.monotonic())

    def has_seen(self, number: int) -> bool:
        return bool(self._received[number])

    def went_to_all(self, number: int) -> bool:
        """Tell whether the signal that the caller has just got went to every process."""
        times, oldest = self._received[number], time.monotonic() - _CALLERS_DELAY
        while system.IS_POSIX and poll(lambda: times, system.SAME_SIGNAL_SECONDS):
            if times.pop(0) > oldest:
                return True
        return False


class _Ranks:
    def __init__(self, job: LocalJob, folder: Folder) -> None:
        self._job, self._folder = job, folder
        self._running: dict[int, int] = {}  # process ids by index
        self._with_children: dict[int, int] = {}  # the same, of ended ranks whose children run
        self._reaped: set[int] = set()  # indices, ahead of the event; their ids are free for reuse
        self._events: queue.SimpleQueue[Callable[[], None]] = queue.SimpleQueue()
        self._stdout = Screen(1)
        self._stderr = self._stdout if job.one_destination else Screen(2)
        self._logs = LogFiles(self._stderr)
        self._relays: list[list[Relay]] = []  # by index
        self._notices: list[threading.Thread] = []
        self._failures: dict[int, Failure] = {}
        self._own_signals = _OwnSignals()
        self._passed_on: list[int] = []
        self._sent_to_rank_alone: set[tuple[int, int]] = set()  # indices and signals
        self._is_told_to_end = False
        self._is_interrupted_twice = False

    def start(self, stdin: int, listener: int) -> None:
        if self._job.is_function:
            # Torch's would unregister its operators, which takes longer than a rank's start.
            python_private.forget_finalizers()
            if self._job.start_method == "fork":
                python_private.forget_exit_handlers()  # they are the user's program's
        gc.freeze()  # keeps a rank's collector off the pages that it shares
        ranks = [self._start_one(index, stdin, listener) for index in range(len(self._job.ranks))]
        # Only now any threads, which a fork would not take along.
        self._own_signals.drop_pending()
        early = _waiting_orders()
        for index, (rank, setup) in enumerate(zip(ranks, self._job.ranks, strict=True)):
            log = self._logs.open(setup.log) if setup.log else None
            for relay in self._relays[index]:
                relay.start(log)
            self._in_thread(functools.partial(self._reap, index, rank))
        # A warning that came before the ranks existed would kill them, as they have no handler yet.
        warnings = {n for n in early if n in system.PASSED_ON and n not in system.ENDING}
        held = warnings.union(self._job.held_signals)
        orders = [number for number in early if number not in warnings]
        self._in_thread(self._own_signals.listen)
        self._in_thread(functools.partial(self._listen_to_caller, orders))
        self._in_thread(functools.partial(self._send_held_signals, held))

    def _start_one(self, index: int, stdin: int, listener: int) -> starting.Child:
        job, setup = self._job, self._job.ranks[index]
        count = 1 if job.one_destination and setup.prefixes[0] == setup.prefixes[1] else 2
        readers, writers = zip(*map(open_channel, job.terminals[:count]), strict=True)
        starting.private.update(readers)
        # A terminal is every rank's, for a debugger. Other input would be split between them.
        has_input = stdin >= 0 and (index == 0 or os.isatty(stdin))
        source = os.dup(stdin) if has_input else os.open(os.devnull, os.O_RDONLY)
        channels = zip(readers, (self._stdout, self._stderr), setup.prefixes, strict=False)
        self._relays.append([Relay(*each, may_prompt=has_input or not index) for each in channels])
        listener = -1 if index else listener
        child = starting.start(
            Rank(job, self._folder, index, listener),
            (source, writers[0], writers[-1]),
            fork=job.start_method != "spawn",
            keep=[listener],
            environ=setup.environ,
            directory=self._folder.path,
        )
        self._running[index] = child.pid
        system.close_all([source, *writers, listener])
        return child

    def _in_thread(self, work: Callable[[], None]) -> None:
        give_up = functools.partial(self._events.put, self._on_callers_end)
        start_thread("supervisor", work, "the ranks are killed", give_up)

    def _reap(self, index: int, rank: starting.Child) -> None:
        status = rank.wait()
        self._reaped.add(index)
        self._events.put(functools.partial(self._on_exit, index, status, time.time()))

    def _listen_to_caller(self, early: list[int]) -> None:
        for number in early:
            self._events.put(functools.partial(self._on_order, number, False))
        while order := os.read(0, 1):
            number = order[0]
            is_delivered = number in system.PASSED_ON and self._own_signals.went_to_all(number)
            self._events.put(functools.partial(self._on_order, number, is_delivered))
        self._events.put(self._on_callers_end)

    def _living(self) -> dict[int, int]:
        """Return the process ids that are sure to be the ranks' own, by index."""
        running = self._running.copy()
        return {index: pid for index, pid in running.items() if index not in self._reaped}

    def _send_held_signals(self, numbers: set[int]) -> None:
        owed = {(index, number) for index in self._living() for number in numbers}
        while owed:
            time.sleep(0.05)
            living = self._living()
            for index, number in sorted(owed):
                if index not in living:
                    owed.remove((index, number))
                elif system.has_handler(living[index], number):
                    system.send(living[index], number)
                    owed.remove((index, number))

    def _on_exit(self, index: int, status: int, when: float) -> None:
        pid = self._running.pop(index)
        if failure := exit_notes.failure_of(self._job, self._folder, index, status, when):
            self._failures[index] = failure
            self._folder.mark(CANNOT_MEET)
        if failure and not self._is_dead_shell(index):
            system.kill_sessions([pid])
        elif system.session_is_running(pid):
            self._with_children[index] = pid
            self._in_thread(functools.partial(self._forget_with_last_child, index, pid))
            if (index, -status) in self._sent_to_rank_alone:
                system.send_to_group(pid, -status)

    def _forget_with_last_child(self, index: int, pid: int) -> None:
        """An ended rank's id names its session only while that has members. Then it is reused."""
        while system.session_is_running(pid):
            time.sleep(_SESSION_CHECK_INTERVAL)
        del self._with_children[index]

    def _is_dead_shell(self, index: int) -> bool:
        """A shell dies of the signal on which its child begins to save."""
        failure = self._failures.get(index)
        return self._job.kind == "program" and bool(failure and -failure.status in system.PASSED_ON)

    def _on_order(self, number: int, is_delivered: bool) -> None:
        if number == END_THE_RANKS:
            self._is_told_to_end = True
            self._folder.mark(CANNOT_MEET)
        elif number not in system.PASSED_ON:  # job control; without a terminal SIGTSTP is ignored
            for pid in self._living().values():
                system.send_to_group(pid, signal.SIGSTOP if number == signal.SIGTSTP else number)
        else:
            if number == signal.SIGINT and number in self._passed_on:
                self._is_interrupted_twice = True
                self._send(system.KILL)  # a rank that is stuck in a collective never sees Ctrl-C
            elif not is_delivered:
                self._send(number)
            self._passed_on.append(number)

    def _on_callers_end(self) -> None:
        raise _CallerIsGone

    def _send(self, number: int, indices: Iterable[int] | None = None) -> None:
        living, is_program = self._living(), self._job.kind == "program"
        for index in living if indices is None else living.keys() & indices:
            pid = living[index]
            if not (is_program and number in system.ENDING and system.send_to_group(pid, number)):
                # The whole group only if the program dies of it: its workers may have no handler.
                system.send(pid, number)
                if is_program:
                    self._sent_to_rank_alone.add((index, number))

    def _wait(self, seconds: float | None, until: Callable[[], object] = bool) -> None:
        """Handle events until no rank runs, `until()` is true, or the time is up."""
        end = None if seconds is None else time.monotonic() + seconds
        while self._running and not until():
            try:
                left = None if end is None else max(0.0, end - time.monotonic())
                handle = self._events.get(timeout=left)
            except queue.Empty:
                return
            handle()

    def watch(self) -> Outcome:
        def is_over() -> bool:
            return bool(self._failures) or self._is_told_to_end or signal.SIGTERM in self._passed_on

        self._wait(self._job.time_limit, is_over)
        if self._failures or signal.SIGTERM not in self._passed_on:
            outcome = self._end_the_rest()
        else:
            self._wait_for_shutdown()
            outcome = Outcome(self._ordered_failures(), [])
        if outcome.failures or outcome.unfinished:
            self._wait_for_children(filter(self._is_dead_shell, self._with_children.copy()))
            self.kill_all()
        else:
            self._wait_for_children(self._with_children.copy())
        for relay in (relay for relays in self._relays for relay in relays):
            relay.finish()
        for notice in self._notices:
            notice.join(_TIME_TO_DIE)
        self._logs.flush()
        return self._completed(outcome)

    def _completed(self, outcome: Outcome) -> Outcome:
        """Add what is known only once all ranks have ended."""
        indices = range(len(self._job.ranks))
        marks = [self._folder.has(RAN_TO_END, index) for index in indices]
        return dataclasses.replace(
            outcome,
            failures=[self._failures.get(each.index, each) for each in outcome.failures],
            ran_to_end=all(marks) and not (self._failures or self._running),
            stop_reason=exit_notes.noted_stop_reason(self._folder, len(indices)),
            has_lost_output=self._logs.has_lost_output,
        )

    def _end_the_rest(self) -> Outcome:
        """After a failure, an order or the time limit; there is no rest if all went well."""
        if self._failures:
            self._wait(
                _TIME_FOR_CAUSE,
                until=lambda: (
                    self._is_told_to_end or not self._ordered_failures()[0].is_consequence
                ),
            )
        outcome = Outcome(self._ordered_failures(), [] if self._failures else list(self._running))
        if outcome.unfinished and self._job.is_function:
            self._collect_stacks()
        if any(-failure.status in system.PASSED_ON for failure in outcome.failures):
            self._wait(system.SAME_SIGNAL_SECONDS, self._ranks_know)  # it may have gone to all
        if outcome.failures and not self._is_left_to_sender():
            self._folder.mark(FAILING)
        if not self._ranks_know():
            # One that has failed by itself is on its way out, and may still be printing why.
            failures = self._ordered_failures()
            spared = {
                each.index for each in failures if each.is_consequence == failures[0].is_consequence
            }
            self._send(signal.SIGTERM, self._running.keys() - spared)
        if system.IS_POSIX:
            self._send(signal.SIGCONT)  # a stopped rank would not act on it
        self._wait_for_shutdown()
        return outcome

    def _ranks_know(self) -> bool:
        """Tell whether every rank has had a signal that ends it."""
        shells = filter(self._is_dead_shell, self._failures)
        ending = (signal.SIGINT, signal.SIGTERM, *(-self._failures[i].status for i in shells))
        return any(n in self._passed_on or self._own_signals.has_seen(n) for n in ending)

    def _is_left_to_sender(self) -> bool:
        """Tell whether the ranks have as long as the sender of a SIGTERM gives them.

        One rank may die of that signal, or exit on it, while another saves. Only a crash means
        that the others may be waiting in vain.
        """
        has_sigterm = signal.SIGTERM in self._passed_on or self._own_signals.has_seen(
            signal.SIGTERM
        )
        has_crashed = any(failure.is_crash for failure in self._failures.values())
        is_ours = has_crashed or self._is_told_to_end or self._is_interrupted_twice
        return self._job.waits_for_sender and has_sigterm and not is_ours

    def _wait_for_shutdown(self) -> None:
        seconds = self._job.shutdown_timeout
        silence = min(seconds / 2, _TIME_IN_SILENCE)
        self._wait(silence)
        if self._running and self._is_left_to_sender():
            self.say(f"waiting for {self._name(self._running)} to end after SIGTERM. {_NO_LIMIT}")
            self._wait(None, until=lambda: not self._is_left_to_sender())
            silence = 0.0
        if self._running and self._failures:
            self._folder.mark(FAILING)
        if self._running:
            self.say(f"waiting up to {seconds:g} s for {self._name(self._running)} to end.")
        self._wait(seconds - silence)
        if self._running:
            self.say(
                f"killing {self._name(self._running)}, still running after {seconds:g} s. "
                "For more time, as for a checkpoint, raise --shutdown-timeout."
            )
            self.kill_all()

    def _wait_for_children(self, indices: Iterable[int]) -> None:
        """Let a `gzip` on a pipe finish. A script's children then live on, as under `python`."""
        job, start, has_said = self._job, time.monotonic(), False
        seconds = _TIME_FOR_FUNCTIONS_CHILDREN if job.is_function else job.shutdown_timeout
        busy, earlier = list(indices), len(self._passed_on)

        def is_awaited(index: int) -> bool:
            has_output = any(relay.thread.is_alive() for relay in self._relays[index])
            matters = job.is_function or has_output or index in self._failures
            pid = self._with_children.get(index)
            return matters and pid is not None and system.session_is_running(pid)

        def has_limit() -> bool:
            """Behind a dead shell, the child is the real rank."""
            return not (self._is_left_to_sender() and any(map(self._is_dead_shell, busy)))

        def is_called_off() -> bool:
            is_signalled = any(number in system.ENDING for number in self._passed_on[earlier:])
            return self._is_interrupted_twice or (is_signalled and not self._failures)

        while busy := list(filter(is_awaited, busy)):
            waited = time.monotonic() - start
            if (waited > seconds and has_limit()) or is_called_off():
                break
            if waited > _TIME_IN_SILENCE and not has_said:
                has_said = True
                awaited = f"for processes that {self._name(busy)} left running"
                self.say(
                    f"waiting up to {seconds:g} s (--shutdown-timeout) {awaited}. "
                    "End them in the script."
                    if has_limit()
                    else f"waiting {awaited} after SIGTERM. {_NO_LIMIT}"
                )
            with contextlib.suppress(queue.Empty):
                self._events.get(timeout=0.02)()
        if job.is_function or is_called_off():
            self.kill_all()

    def _name(self, indices: Iterable[int]) -> str:
        return name_ranks(int(self._job.ranks[index].environ["RANK"]) for index in indices)

    def say(self, text: str) -> None:
        """In a thread, since nobody may be reading."""
        if not self._job.is_function:
            write = functools.partial(self._stderr.say, text)
            self._notices.append(start_thread("notice", write, "a message is lost"))

    def _ordered_failures(self) -> list[Failure]:
        leaving = filter(None, (exit_notes.noted_failure(self._folder, n) for n in self._running))
        failures = [*self._failures.values(), *leaving]
        return cause_first(failures)

    def _collect_stacks(self) -> None:
        if system.STACK_SIGNAL:
            self._send(system.STACK_SIGNAL)
            poll(lambda: all(map(self._folder.stack, self._running)), _TIME_FOR_STACKS)
            time.sleep(0.05)  # a stack is written a line at a time

    def kill_all(self) -> None:
        system.kill_sessions([*self._running.values(), *self._with_children.copy().values()])
        self._wait(_TIME_TO_DIE)

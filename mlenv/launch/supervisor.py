"""The parent of one job's ranks: passes on their signals and output, and sees that all of them end.

It is a process of its own so that it can still end them after the caller was killed.
"""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import os
import pickle
import queue
import shutil
import signal
import threading
import time
from collections.abc import Callable, Iterable

from mlenv.core.wording import name_ranks
from mlenv.launch import signals, system
from mlenv.launch.job import Failure, Folder, Job, Outcome, Streams, Work
from mlenv.launch.output import Log, Relay, Screen, write_all
from mlenv.launch.starting import start_ranks

# How long a rank's broken connection waits for the failure that caused it.
_TIME_FOR_CAUSE = 2.0
_TIME_FOR_STACKS = 1.0
_TIME_FOR_FUNCTIONS_CHILDREN = 10.0
_TIME_IN_SILENCE = 5.0
_TIME_TO_DIE = 10.0


class _CallerIsGone(Exception):
    pass


def main(
    directory: str,
    descriptors: tuple[int, ...],
    work: Work | None = None,
    *,
    problem: str = "",
    may_fork: bool = True,
) -> None:
    system.hold_signals(True)
    folder, streams = Folder(directory), Streams(*descriptors)
    supervisor = Supervisor(folder, streams)
    try:
        if not problem:
            supervisor.start(work, may_fork)
        outcome = Outcome([], [], problem) if problem else supervisor.watch()
        if streams.outcome < 0:
            folder.put("outcome", None, outcome)
        else:
            with contextlib.suppress(BrokenPipeError):
                write_all(streams.outcome, pickle.dumps(outcome))
    except _CallerIsGone:
        supervisor.kill_all()
        shutil.rmtree(directory, ignore_errors=True)
    except BaseException:
        supervisor.kill_all()
        raise


class Supervisor:
    def __init__(self, folder: Folder, streams: Streams) -> None:
        self._folder, self._streams = folder, streams
        self._job: Job = folder.get("job")
        self._running: dict[int, int] = {}  # process ids by index
        self._with_children: dict[int, int] = {}  # the same, of ended ranks whose children run
        self._events: queue.SimpleQueue[Callable[[], None]] = queue.SimpleQueue()
        self._stdout = Screen(streams.stdout)
        self._stderr = self._stdout if self._job.one_destination else Screen(streams.stderr)
        self._relays: list[list[Relay]] = []  # by index
        self._notices: list[threading.Thread] = []
        self._failures: dict[int, Failure] = {}
        self._passed_on: list[int] = []

    def start(self, work: Work | None, may_fork: bool) -> None:
        job = self._job if may_fork else dataclasses.replace(self._job, start_method="spawn")
        screens, ranks = (self._stdout, self._stderr), []
        for index, rank in enumerate(start_ranks(self._folder, job, self._streams, screens, work)):
            self._running[index] = rank.pid
            ranks.append(rank)
        self._relays = [rank.relays for rank in ranks]
        self._witness = signals.Witness()
        if not may_fork:
            self._say("an import has started the GPU, so each rank is a fresh interpreter.")
        for index, rank in enumerate(ranks):
            path = job.output(index).log
            log = Log(path, self._stderr) if path else None
            for relay in rank.relays:
                relay.log = log
                relay.start()
            threading.Thread(target=self._reap, args=(index, rank.wait), daemon=True).start()
        for listen in (self._witness.listen, self._listen_to_caller):
            threading.Thread(target=listen, daemon=True).start()

    def _reap(self, index: int, wait: Callable[[], int]) -> None:
        status = wait()
        self._events.put(functools.partial(self._on_exit, index, status, time.time()))

    def _listen_to_caller(self) -> None:
        while order := os.read(self._streams.lifeline, 1):
            number = order[0]
            if number in system.PASSED_ON:
                is_delivered = self._witness.ranks_got(number, time.monotonic())
                self._events.put(functools.partial(self._on_signal, number, is_delivered))
            else:
                self._events.put(functools.partial(self._on_job_control, number))
        self._events.put(self._on_callers_end)

    def _on_exit(self, index: int, status: int, when: float) -> None:
        pid = self._running.pop(index)
        if failure := self._folder.failure(index):
            self._failures[index] = failure
        elif status or (self._job.is_function and not self._folder.has("result", index)):
            self._failures[index] = Failure(index, when, status)
        # A shell dies of the signal on which its child begins to save.
        is_shell = self._job.is_program and -status in system.ENDING
        if index in self._failures and not is_shell:
            system.send_to_group(pid, system.KILL)
        elif system.group_is_running(pid):
            self._with_children[index] = pid

    def _on_signal(self, number: int, is_delivered: bool) -> None:
        # A rank that is stuck inside a collective never sees Ctrl-C.
        if number == signal.SIGINT and number in self._passed_on:
            self._send(system.KILL)
        elif not is_delivered:
            self._send(number)
        self._passed_on.append(number)

    def _on_job_control(self, number: int) -> None:
        # A process without a terminal ignores SIGTSTP.
        for pid in self._running.values():
            system.send_to_group(pid, signal.SIGSTOP if number == signal.SIGTSTP else number)

    def _on_callers_end(self) -> None:
        raise _CallerIsGone

    def _send(self, number: int) -> None:
        for pid in self._running.values():
            self._send_to(pid, number)

    def _send_to(self, pid: int, number: int) -> None:
        is_for_all = self._job.is_program and number in system.ENDING
        if not (is_for_all and system.send_to_group(pid, number)):
            system.send(pid, number)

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
        self._wait(
            self._job.time_limit, lambda: self._failures or signal.SIGTERM in self._passed_on
        )
        if self._failures or signal.SIGTERM not in self._passed_on:
            outcome = self._end_the_rest()
        else:
            self._wait_for_shutdown()
            outcome = Outcome(self._ordered_failures(), [])
        if not (outcome.failures or outcome.overdue):
            self._wait_for_children(self._with_children)
        else:
            failed = self._with_children.keys() & self._failures
            self._wait_for_children({index: self._with_children[index] for index in failed})
            self.kill_all()
        for relay in (relay for relays in self._relays for relay in relays):
            relay.finish()
        for notice in self._notices:
            notice.join(_TIME_TO_DIE)
        return outcome

    def _end_the_rest(self) -> Outcome:
        """After a failure or at the time limit; there is no rest if all went well."""
        if self._failures:
            self._wait(_TIME_FOR_CAUSE, until=lambda: not self._ordered_failures()[0].is_echo)
        outcome = Outcome(self._ordered_failures(), [] if self._failures else list(self._running))
        if outcome.overdue:
            self._collect_stacks()
        if any(-failure.status in system.PASSED_ON for failure in outcome.failures):
            self._wait(signals.SAME_SIGNAL_SECONDS, self._ranks_know)  # it may have gone to all
        if not self._ranks_know():
            # One that has failed is on its way out, and may still be printing why.
            for index, pid in self._running.items():
                if not self._folder.has("failure", index):
                    self._send_to(pid, signal.SIGTERM)
        self._wait_for_shutdown()
        return outcome

    def _ranks_know(self) -> bool:
        ending = (signal.SIGINT, signal.SIGTERM)
        return any(number in self._passed_on or self._witness.has_seen(number) for number in ending)

    def _wait_for_shutdown(self) -> None:
        seconds = self._job.shutdown_timeout
        self._wait(min(seconds / 2, _TIME_IN_SILENCE))
        if self._running:
            self._say(f"waiting up to {seconds:g} s for {self._name(self._running)} to end.")
        self._wait(max(seconds / 2, seconds - _TIME_IN_SILENCE))
        if self._running:
            self._say(
                f"killing {self._name(self._running)}, still running after {seconds:g} s. "
                "For more time, as for a checkpoint, raise --shutdown-timeout."
            )
            self.kill_all()

    def _wait_for_children(self, groups: dict[int, int]) -> None:
        """Let a `gzip` on a pipe finish. A script's children then live on, as under `python`."""
        job, start, has_said = self._job, time.monotonic(), False
        seconds = _TIME_FOR_FUNCTIONS_CHILDREN if job.is_function else job.shutdown_timeout
        earlier = len(self._passed_on)

        def is_called_off() -> bool:
            return not self._failures and any(n in system.ENDING for n in self._passed_on[earlier:])

        while busy := [
            index
            for index, pid in groups.items()
            if job.is_function or any(relay.thread.is_alive() for relay in self._relays[index])
            if system.group_is_running(pid)
        ]:
            waited = time.monotonic() - start
            if waited > seconds or is_called_off():
                break
            if waited > _TIME_IN_SILENCE and not has_said:
                has_said = True
                self._say(
                    f"waiting up to {seconds:g} s (--shutdown-timeout) for processes that "
                    f"{self._name(busy)} left running. End them in the script."
                )
            with contextlib.suppress(queue.Empty):
                self._events.get(timeout=0.02)()
        if job.is_function or is_called_off():
            self.kill_all()

    def _name(self, indices: Iterable[int]) -> str:
        return name_ranks(int(self._job.environs[index]["RANK"]) for index in indices)

    def _say(self, text: str) -> None:
        """In a thread, since nobody may be reading."""
        if not self._job.is_function:
            self._notices.append(
                threading.Thread(target=self._stderr.say, args=(text,), daemon=True)
            )
            self._notices[-1].start()

    def _ordered_failures(self) -> list[Failure]:
        leaving = filter(None, map(self._folder.failure, self._running))
        failures = [*self._failures.values(), *leaving]
        return sorted(failures, key=lambda failure: (failure.is_echo, failure.time))

    def _collect_stacks(self) -> None:
        if system.STACK_SIGNAL:
            self._send(system.STACK_SIGNAL)
            end = time.monotonic() + _TIME_FOR_STACKS
            while time.monotonic() < end and not all(map(self._folder.stack, self._running)):
                time.sleep(0.01)
            time.sleep(0.05)  # a stack is written a line at a time

    def kill_all(self) -> None:
        self._send(system.KILL)
        for pid in (*self._running.values(), *self._with_children.values()):
            system.send_to_group(pid, system.KILL)
        self._wait(_TIME_TO_DIE)

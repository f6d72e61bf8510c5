"""The caller's side of a job: gets a supervisor started, and waits for its outcome."""

from __future__ import annotations

import contextlib
import enum
import functools
import os
import pickle
import queue
import threading
from collections.abc import Callable, Iterator, Mapping

from mlenv.core.log import debug
from mlenv.core.process import after_fork
from mlenv.core.threads import start_thread
from mlenv.core.waiting import Deadline, poll
from mlenv.errors import ConfigError, SpawnError, call_site
from mlenv.launch.processes import orders, starting, system, zygote
from mlenv.launch.processes.failure import Outcome
from mlenv.launch.processes.folder import OUTCOME, Folder
from mlenv.launch.processes.local_job import LocalJob, StartMethod
from mlenv.launch.processes.supervisor import Descriptors, Supervisor

START_METHODS: tuple[StartMethod, ...] = ("forkserver", "spawn", "fork")
_TIME_TO_CLEAR_UP = 10.0
_SIGNAL_CHECK_INTERVAL = 0.1  # a signal that goes to another thread does not wake this one

Sink = Callable[[bytes], object]

_forking = threading.Lock()  # so that no other job's fork copies the pipes that are handed down


def choose_start_method(start_method: str | None) -> StartMethod:
    """Return the method that was asked for, or else this system's default."""
    usable = _usable_start_methods()
    for method in usable:
        if start_method in (None, method):
            return method
    raise ConfigError(
        f"start_method={start_method!r} (from {call_site()}) is not one that this system has. "
        f"Use {' or '.join(usable)}, or leave it out."
    )


def _usable_start_methods() -> tuple[StartMethod, ...]:
    """Return them with the default first."""
    if system.CAN_FORK_SAFELY:
        return START_METHODS
    if system.IS_POSIX:
        return ("spawn", "fork")
    return ("spawn",)


@contextlib.contextmanager
def launch(
    folder: Folder, job: LocalJob, *, stdin: int = -1, listener: int = -1
) -> Iterator[Launch]:
    """Start the job's ranks. Leaving the block ends whatever still runs."""
    running = Launch(folder)
    try:
        running.start(job, stdin, listener)
        yield running
    finally:
        running.close()


class _Pipe(enum.Enum):
    """A pipe from the supervisor."""

    STDOUT = enum.auto()
    STDERR = enum.auto()
    OUTCOME = enum.auto()


class Launch:
    """The pipes to and from one job's supervisor. It has ended when all from it have closed."""

    def __init__(self, folder: Folder) -> None:
        self._folder = folder
        self._control_pipe = -1  # for orders. Closing it has the supervisor kill the ranks
        self._open_pipes: set[_Pipe] = set()
        # Bounded, so that the ranks wait for a slow reader. An empty chunk is a pipe's last.
        self._chunks: queue.Queue[tuple[_Pipe, bytes]] = queue.Queue(maxsize=64)
        self._supervisor: starting.Child | None = None  # None if it is the zygote's child
        self._is_function = False

    def start(self, job: LocalJob, stdin: int, listener: int) -> None:
        debug("starting %d rank(s) by %s", len(job.ranks), job.start_method)
        self._is_function = job.is_function
        with _forking:
            supervisors_stdin, self._control_pipe = os.pipe()
            readers: dict[_Pipe, int] = {}
            writers: dict[_Pipe, int] = {}
            for pipe in _Pipe:
                readers[pipe], writers[pipe] = os.pipe()
            starting.close_in_forks(self._control_pipe, *readers.values())
            ranks_input = os.dup(stdin) if stdin >= 0 else os.open(os.devnull, os.O_RDONLY)
            own_streams = (os.dup(1), os.dup(2))

            streams = starting.Streams(
                supervisors_stdin, writers[_Pipe.STDOUT], writers[_Pipe.STDERR]
            )
            if system.IS_POSIX:
                handed_down = Descriptors(
                    writers[_Pipe.OUTCOME], ranks_input, *own_streams, listener
                )
                role = Supervisor(job, self._folder, handed_down)
            else:
                role = Supervisor(job, self._folder)  # Windows hands down only the three streams
            try:
                self._start_supervisor(role, streams)
            except OSError as error:
                raise SpawnError(
                    f"Cannot start the ranks: {error}. Check that {self._folder.path} has room, "
                    "or set TMPDIR."
                ) from None
            finally:
                system.close_all((supervisors_stdin, *writers.values(), ranks_input, *own_streams))
                for pipe, source in readers.items():
                    self._read_in_background(pipe, source)

    def _start_supervisor(self, role: Supervisor, streams: starting.Streams) -> None:
        job = role.job
        directory = self._folder.path
        if job.has_zygote:
            zygote.request(role, streams, job.environ, job.preload, directory)
        elif job.start_method == "fork" and job.is_function:
            # Only `spawn()` has something to pass on by a fork of this very moment: its function.
            self._supervisor = starting.start_forked(role, streams, keep=role.descriptors)
        else:
            self._supervisor = starting.start_fresh(
                role, streams, keep=role.descriptors, directory=directory
            )

    def _read_in_background(self, pipe: _Pipe, source: int) -> None:
        mark_end = functools.partial(self._chunks.put, (pipe, b""))

        def read() -> None:
            while data := os.read(source, 1 << 16):
                self._chunks.put((pipe, data))
            starting.release(source)
            os.close(source)
            mark_end()

        start_thread("reader", read, "the ranks' output is lost", mark_end)
        self._open_pipes.add(pipe)

    def pass_on(self, number: int) -> None:
        """Have the ranks get a signal, unless it has gone to every process. Safe in a handler."""
        with contextlib.suppress(OSError):
            os.write(self._control_pipe, bytes([number]))

    def end_the_ranks(self, is_planned: bool) -> None:
        """End them as after a failure of one of them. If that is planned, none is to blame."""
        self.pass_on(orders.END_AS_PLANNED if is_planned else orders.END_FOR_FAILURE)

    def end_at_limit(self) -> None:
        """Kill them, once their stacks are saved. Those that wait would never act on SIGTERM."""
        self.pass_on(orders.END_AT_LIMIT)

    def ask_for_lines(self) -> None:
        """Have those dump their stacks that cannot tell their line otherwise."""
        self.pass_on(orders.ASK_FOR_LINES)

    def wait(self, stdout: Sink | None = None, stderr: Sink | None = None) -> Outcome:
        """Write the ranks' output until they have ended. Jupyter needs that done in this thread.

        A stream without a sink is dropped.
        """
        sent = bytearray()
        sinks = {_Pipe.STDOUT: stdout, _Pipe.STDERR: stderr, _Pipe.OUTCOME: sent.extend}
        while self._open_pipes:
            self._take_chunk(sinks)
        if sent:
            outcome = pickle.loads(sent)
        elif self._folder.has(OUTCOME):
            outcome = self._folder.get(OUTCOME)
        else:
            raise SpawnError(
                "The process that supervises the ranks has died, and they with it. Check that "
                "`import torch` works, and that the machine has not run out of memory."
            )
        assert isinstance(outcome, Outcome)
        if outcome.problem:
            raise ConfigError(outcome.problem)
        debug("the ranks have ended, %d of them by a failure", len(outcome.failures))
        return outcome

    def _take_chunk(self, sinks: Mapping[_Pipe, Sink | None]) -> None:
        try:
            pipe, data = self._chunks.get(timeout=_SIGNAL_CHECK_INTERVAL)
        except queue.Empty:
            return
        if not data:
            self._open_pipes.discard(pipe)
        elif sink := sinks.get(pipe):
            sink(data)

    def close(self) -> None:
        """Have the supervisor kill whatever still runs, and wait for it to go."""
        control_pipe = self._control_pipe
        self._control_pipe = -1  # first, since a signal's handler may write to it
        starting.release(control_pipe)
        system.close_all([control_pipe])
        deadline = Deadline(_TIME_TO_CLEAR_UP)
        while self._open_pipes and deadline.left() > 0:
            self._take_chunk({})
        if self._supervisor and self._is_function and not self._open_pipes:  # or it may stay
            poll(self._supervisor.has_ended, _TIME_TO_CLEAR_UP)


@after_fork
def _renew_lock() -> None:
    global _forking
    _forking = threading.Lock()

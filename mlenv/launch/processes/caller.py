"""The caller's side of a job: gets a supervisor started, and waits for its outcome."""

from __future__ import annotations

import contextlib
import functools
import os
import pickle
import queue
import threading
import time
from collections.abc import Callable, Iterator

from mlenv.core.process import after_fork
from mlenv.core.threads import start_thread
from mlenv.core.waiting import poll
from mlenv.errors import ConfigError, SpawnError, call_site
from mlenv.launch.processes import starting, system, zygote
from mlenv.launch.processes.failure import Outcome
from mlenv.launch.processes.folder import Folder
from mlenv.launch.processes.local_job import LocalJob, StartMethod
from mlenv.launch.processes.supervisor import END_THE_RANKS, Supervisor

START_METHODS: tuple[StartMethod, ...] = ("forkserver", "spawn", "fork")
_TIME_TO_CLEAR_UP = 10.0

Sink = Callable[[bytes], object]

_forking = threading.Lock()  # so that no other job's fork copies the pipes that are handed down


def choose_start_method(start_method: str | None) -> StartMethod:
    usable = [
        method
        for method in START_METHODS
        if method == "spawn" or system.CAN_FORK_SAFELY or (method == "fork" and system.IS_POSIX)
    ]
    for method in usable:
        if start_method in (None, method):
            return method
    raise ConfigError(
        f"start_method={start_method!r} (from {call_site()}) is not one that this system has. "
        f"Use {' or '.join(usable)}, or leave it out."
    )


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


class Launch:
    def __init__(self, folder: Folder) -> None:
        self._folder = folder
        self._lifeline = -1
        self._chunks: queue.Queue[tuple[int, bytes]] = queue.Queue(maxsize=64)
        self._open_streams = 0
        self._supervisor: starting.Child | None = None

    def start(self, job: LocalJob, stdin: int, listener: int) -> None:
        with _forking:
            lifeline, self._lifeline = os.pipe()
            readers, writers = zip(os.pipe(), os.pipe(), os.pipe(), strict=True)
            starting.private.update((self._lifeline, *readers))
            stdin = os.open(os.devnull, os.O_RDONLY) if stdin < 0 else os.dup(stdin)
            # Windows hands down only the three standard streams.
            extra = (writers[2], stdin, listener) if system.IS_POSIX else (-1, -1, -1)
            try:
                self._start(Supervisor(job, self._folder, *extra), (lifeline, *writers[:2]))
            except OSError as error:
                raise SpawnError(
                    f"Cannot start the ranks: {error}. Check that {self._folder.path} has room, "
                    "or set TMPDIR."
                ) from None
            finally:
                system.close_all((lifeline, *writers, stdin))
                for stream, source in enumerate(readers):
                    read = functools.partial(self._read, stream, source)
                    at_end = functools.partial(self._chunks.put, (stream, b""))
                    start_thread("reader", read, "the ranks' output is lost", at_end)
                    self._open_streams += 1

    def _start(self, role: Supervisor, standard: tuple[int, ...]) -> None:
        method = role.job.start_method
        # Only `spawn()` has something to pass on by a fork of this very moment: its function.
        if method == "forkserver" or (method == "fork" and not role.job.is_function):
            zygote.request(role, standard, role.job.environ, role.job.preload, role.folder.path)
        else:
            self._supervisor = starting.start(
                role, standard, fork=method == "fork", keep=role.extra, directory=role.folder.path
            )

    def _read(self, stream: int, source: int) -> None:
        while data := os.read(source, 1 << 16):
            self._chunks.put((stream, data))
        starting.close_private(source)
        self._chunks.put((stream, b""))

    def pass_on(self, number: int) -> None:
        with contextlib.suppress(OSError):
            os.write(self._lifeline, bytes([number]))

    def end_the_ranks(self) -> None:
        """As after a failure of one of them."""
        self.pass_on(END_THE_RANKS)

    def wait(self, stdout: Sink, stderr: Sink) -> Outcome:
        """Write the ranks' output until they have ended. Jupyter needs that done in this thread."""
        sent = bytearray()
        while self._open_streams:
            self._take_chunk((stdout, stderr, sent.extend))
        if not (sent or self._folder.has("outcome")):
            raise SpawnError(
                "The process that supervises the ranks has died, and they with it. Check that "
                "`import torch` works, and that the machine has not run out of memory."
            )
        outcome = pickle.loads(sent) if sent else self._folder.get("outcome")
        assert isinstance(outcome, Outcome)
        if outcome.problem:
            raise ConfigError(outcome.problem)
        return outcome

    def _take_chunk(self, sinks: tuple[Sink, ...]) -> None:
        with contextlib.suppress(queue.Empty):
            stream, data = self._chunks.get(timeout=0.1)  # a signal may go to another thread
            if data:
                sinks[stream](data)
            else:
                self._open_streams -= 1

    def close(self) -> None:
        if self._lifeline >= 0:
            lifeline, self._lifeline = self._lifeline, -1
            starting.close_private(lifeline)
        end = time.monotonic() + _TIME_TO_CLEAR_UP
        while self._open_streams and time.monotonic() < end:
            self._take_chunk((len, len, len))
        if self._supervisor and not self._open_streams:
            poll(self._supervisor.has_ended, _TIME_TO_CLEAR_UP)


@after_fork
def _renew_lock() -> None:
    global _forking
    _forking = threading.Lock()

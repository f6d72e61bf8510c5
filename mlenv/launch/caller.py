"""The caller's side of a job: gets a supervisor started, and waits for its outcome."""

from __future__ import annotations

import contextlib
import os
import pickle
import queue
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Iterator

from mlenv.errors import ConfigError, SpawnError, call_site
from mlenv.launch import packing, supervisor, system, zygote
from mlenv.launch.job import Folder, Job, Outcome, Streams, Work

START_METHODS = ("forkserver", "spawn", "fork")
_TIME_TO_CLEAR_UP = 10.0

Sink = Callable[[bytes], object]

# Our ends of live jobs' pipes. A forked child that kept one would hide the caller's death.
_private: set[int] = set()
_forking = threading.Lock()


def choose_start_method(start_method: str | None) -> str:
    usable = [
        method
        for method in START_METHODS
        if method == "spawn" or system.CAN_FORK_SAFELY or (method == "fork" and system.IS_POSIX)
    ]
    if start_method is not None and start_method not in usable:
        raise ConfigError(
            f"start_method={start_method!r} (from {call_site()}) is not one that this system has. "
            f"Use {' or '.join(usable)}, or leave it out."
        )
    return start_method or usable[0]


@contextlib.contextmanager
def launch(
    folder: Folder, job: Job, work: Work, *, stdin: int = -1, listener: int = -1
) -> Iterator[Launch]:
    """Start `work` on every rank. Leaving the block ends whatever still runs."""
    try:
        folder.put("job", None, job)
        if job.start_method != "fork":
            folder.put("work", None, work, packing.dump_for_ranks)
    except OSError as error:
        raise SpawnError(
            f"Cannot write to {folder.path}: {error}. Set TMPDIR to a place with room."
        ) from None
    running = Launch(folder)
    try:
        running.start(job, work, stdin, listener)
        yield running
    finally:
        running.end()


class Launch:
    def __init__(self, folder: Folder) -> None:
        self.folder = folder
        self._lifeline = -1
        self._chunks: queue.Queue[tuple[int, bytes]] = queue.Queue(maxsize=64)
        self._open_streams = 0
        self._reap: Callable[[], object] = bool

    def start(self, job: Job, work: Work, stdin: int, listener: int) -> None:
        with _forking:
            lifeline, self._lifeline = os.pipe()
            readers, writers = zip(os.pipe(), os.pipe(), os.pipe(), strict=True)
            _private.update((self._lifeline, *readers))
            stdin = os.open(os.devnull, os.O_RDONLY) if stdin < 0 else os.dup(stdin)
            try:
                self._start_supervisor(
                    job, work, Streams._make((lifeline, *writers, stdin, listener))
                )
            finally:
                system.close_all((lifeline, *writers, stdin))
                for stream, source in enumerate(readers):
                    threading.Thread(target=self._read, args=(stream, source), daemon=True).start()
                    self._open_streams += 1

    def _start_supervisor(self, job: Job, work: Work, streams: Streams) -> None:
        directory = self.folder.path
        if job.start_method == "forkserver":
            zygote.start_supervisor(job, directory, streams)
        elif job.start_method == "fork":
            for stream in filter(None, (sys.__stdout__, sys.__stderr__)):
                stream.flush()
            pid = system.fork(lambda: supervisor.main(directory, streams, work))
            self._reap = lambda: os.waitpid(pid, 0)
        else:
            # Windows hands down only the three standard streams.
            extra = streams[3:] if system.IS_POSIX else (-1, -1, -1)
            self._reap = subprocess.Popen(
                system.python_command(supervisor.__name__, directory, (0, 1, 2, *extra)),
                stdin=streams.lifeline,
                stdout=streams.stdout,
                stderr=streams.stderr,
                pass_fds=[descriptor for descriptor in extra if descriptor >= 0],
                start_new_session=system.IS_POSIX,
            ).wait

    def _read(self, stream: int, source: int) -> None:
        while data := os.read(source, 1 << 16):
            self._chunks.put((stream, data))
        _close(source)
        self._chunks.put((stream, b""))

    def pass_on(self, number: int) -> None:
        with contextlib.suppress(OSError):
            os.write(self._lifeline, bytes([number]))

    def wait(self, stdout: Sink, stderr: Sink) -> Outcome:
        """Write the ranks' output until they have ended. Jupyter needs that done in this thread."""
        sent = bytearray()
        while self._open_streams:
            self._take_chunk((stdout, stderr, sent.extend), 1.0)
        if not (sent or self.folder.has("outcome")):
            raise SpawnError(
                "The process that supervises the ranks has died, and they with it. Check that "
                "`import torch` works, and that the machine has not run out of memory."
            )
        outcome: Outcome = pickle.loads(sent) if sent else self.folder.get("outcome")
        if outcome.problem:
            raise ConfigError(outcome.problem)
        return outcome

    def _take_chunk(self, sinks: tuple[Sink, ...], seconds: float) -> None:
        with contextlib.suppress(queue.Empty):
            stream, data = self._chunks.get(timeout=seconds)
            if data:
                sinks[stream](data)
            else:
                self._open_streams -= 1

    def end(self) -> None:
        if self._lifeline >= 0:
            lifeline, self._lifeline = self._lifeline, -1
            _close(lifeline)
        end = time.monotonic() + _TIME_TO_CLEAR_UP
        while self._open_streams and time.monotonic() < end:
            self._take_chunk((len, len, len), 0.1)
        if not self._open_streams:
            with contextlib.suppress(ChildProcessError):
                self._reap()


def _close(descriptor: int) -> None:
    _private.discard(descriptor)
    os.close(descriptor)


def _after_fork() -> None:
    global _forking
    _forking = threading.Lock()
    system.close_all(_private)
    _private.clear()


if system.IS_POSIX:
    os.register_at_fork(after_in_child=_after_fork)

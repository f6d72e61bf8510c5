"""The launcher's own stdout and stderr."""

from __future__ import annotations

import contextlib
import os
import select
import stat
import threading

from mlenv.core.waiting import Deadline, poll
from mlenv.launch.processes import system
from mlenv.launch.processes.output import launcher_line, write_all

_PATIENCE = 3.0  # with a reader that takes nothing, once the job has been told to end

_NAMES = {1: "stdout", 2: "stderr"}


class Console:
    """The launcher's own stdout and stderr, which may be full, stuck or gone."""

    def __init__(self) -> None:
        self.is_signalled = False  # from then on, a reader that leaves does not end the ranks
        self.is_ending = False  # from then on, one that takes nothing does not hold them up
        self.status = 0  # 1 once output has been lost
        self._failed: set[int] = set()  # descriptors whose failure has been said
        self._stuck: set[int] = set()  # descriptors that are no longer waited for
        self._writing = threading.RLock()
        self._is_in_line = False  # the last that stderr shows is unfinished, as a progress bar is
        self._is_one_place = os.path.samestat(os.fstat(1), os.fstat(2))

    def say(self, text: str) -> None:
        """Write a line of the launcher's own to stderr."""
        self.show(launcher_line(text))

    def show(self, text: str) -> None:
        """Write whole lines to stderr, which begin on a line of their own."""
        with self._writing, contextlib.suppress(BrokenPipeError):
            start = "\n" if self._is_in_line else ""
            self.write(2, f"{start}{text}\n".encode(errors="replace"))

    def write(self, descriptor: int, data: bytes) -> None:
        """Write to stdout or stderr. A full disk is said once, and is no reason to end the ranks.

        Raises:
            BrokenPipeError: The reader has left, which ends the job as it would end `cat`.
        """
        try:
            with self._writing:
                self._write(descriptor, data)
                if descriptor == 2 or self._is_one_place:
                    self._is_in_line = not data.endswith(b"\n")
        except BrokenPipeError as error:
            # The reader may have died of a signal that is still on its way to us.
            if not poll(lambda: self.is_signalled, system.SAME_SIGNAL_SECONDS):
                raise
            self._complain(descriptor, error)
        except OSError as error:
            if not self.is_ending:
                self.status = 1
            self._complain(descriptor, error)

    def _complain(self, descriptor: int, error: OSError) -> None:
        if descriptor not in self._failed:
            self._failed.add(descriptor)
            self.say(
                f"cannot write to {_NAMES[descriptor]}: {error.strerror}. The ranks go on, but "
                "their output is lost. Free some space, or send it elsewhere."
            )

    def _write(self, descriptor: int, data: bytes) -> None:
        if not system.IS_POSIX or stat.S_ISREG(os.fstat(descriptor).st_mode):
            write_all(descriptor, data)
            return
        for start in range(0, len(data), select.PIPE_BUF):  # as much as never blocks
            if not self._wait_for_room(descriptor):
                return
            write_all(descriptor, data[start : start + select.PIPE_BUF])

    def _wait_for_room(self, descriptor: int) -> bool:
        """Wait for the reader. Return False if the job is ending, and the reader takes nothing."""
        was_stuck = descriptor in self._stuck
        deadline = Deadline(0 if was_stuck else _PATIENCE)
        while not _has_room(descriptor, 0 if was_stuck else 0.1):
            if self.is_ending and deadline.left() <= 0:
                self._stuck.add(descriptor)
                return False
        self._stuck.discard(descriptor)
        return True


def _has_room(descriptor: int, seconds: float) -> bool:
    _, writable, _ = select.select([], [descriptor], [], seconds)
    return bool(writable)

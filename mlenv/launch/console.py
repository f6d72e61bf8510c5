"""The launcher's own stdout and stderr, which may be full, stuck or gone."""

from __future__ import annotations

import contextlib
import os
import select
import stat
import time

from mlenv.launch import system
from mlenv.launch.output import write_all

_NAMES = {1: "stdout", 2: "stderr"}
_PATIENCE = 3.0  # with a reader that takes nothing, once the job has been signalled


class Console:
    def __init__(self) -> None:
        self.is_signalled = False  # from then on, no output may hold up or end the ranks
        self.has_lost_output = False
        self._failed: set[int] = set()
        self._stuck: set[int] = set()

    def say(self, text: str) -> None:
        with contextlib.suppress(BrokenPipeError):
            self.write(2, f"mlenv run: {text}\n".encode(errors="replace"))

    def write(self, descriptor: int, data: bytes) -> None:
        """A full disk is no reason to end the ranks. A reader that has left is, as for `cat`."""
        try:
            self._write(descriptor, data)
        except OSError as error:
            if isinstance(error, BrokenPipeError) and not self.is_signalled:
                raise
            self.has_lost_output |= not self.is_signalled
            if descriptor not in self._failed:
                self._failed.add(descriptor)
                self.say(
                    f"cannot write to {_NAMES[descriptor]}: {error.strerror}. The ranks go on, but "
                    "their output is lost. Free some space, or send it elsewhere."
                )

    def _write(self, descriptor: int, data: bytes) -> None:
        if not system.IS_POSIX or stat.S_ISREG(os.fstat(descriptor).st_mode):
            return write_all(descriptor, data)
        for start in range(0, len(data), select.PIPE_BUF):  # as much as never blocks
            if not self._wait_for_room(descriptor):
                return
            write_all(descriptor, data[start : start + select.PIPE_BUF])

    def _wait_for_room(self, descriptor: int) -> bool:
        end = time.monotonic() + _PATIENCE
        while not select.select([], [descriptor], [], 0 if descriptor in self._stuck else 0.1)[1]:
            if self.is_signalled and (descriptor in self._stuck or time.monotonic() > end):
                self._stuck.add(descriptor)
                return False
        self._stuck.discard(descriptor)
        return True

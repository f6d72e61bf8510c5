"""The launcher's own stdout and stderr."""

from __future__ import annotations

import contextlib
import os
import select
import stat
import time

from mlenv.core.waiting import poll
from mlenv.launch.processes import system
from mlenv.launch.processes.output import write_all

_PATIENCE = 3.0  # with a reader that takes nothing, once the job has been told to end

_NAMES = {1: "stdout", 2: "stderr"}


class Console:
    """The launcher's own stdout and stderr, which may be full, stuck or gone."""

    def __init__(self) -> None:
        self.is_signalled = False  # from then on, a reader that leaves does not end the ranks
        self.is_ending = False  # from then on, one that takes nothing does not hold them up
        self.status = 0  # 1 once output has been lost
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
            # The reader may have died of a signal that is still on its way to us.
            if isinstance(error, BrokenPipeError) and not poll(
                lambda: self.is_signalled, system.SAME_SIGNAL_SECONDS
            ):
                raise
            self.status |= not (self.is_ending or isinstance(error, BrokenPipeError))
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
            if self.is_ending and (descriptor in self._stuck or time.monotonic() > end):
                self._stuck.add(descriptor)
                return False
        self._stuck.discard(descriptor)
        return True

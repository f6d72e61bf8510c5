"""Carries the ranks' output to one place, without mixing ranks within a line."""

from __future__ import annotations

import contextlib
import functools
import os
import re
import struct
import sys
import threading
import time
from collections.abc import Callable

from mlenv.core.threads import start_thread

if sys.platform != "win32":
    import fcntl
    import termios
    import tty

# How long whole lines wait for another rank to finish its line, before that is broken in two.
_HOLD_SECONDS = 1.0
_LONGEST_LINE = 1 << 24
_LINE_START = re.compile(rb"(?<=\n)(?=.)|(?<=\r)(?=[^\r\n])", re.DOTALL)


def launcher_line(text: str) -> str:
    """Return `text` as a line of `mlenv run`'s own, with the date and time. It has no newline."""
    return f"mlenv run: {time.strftime('%Y-%m-%d %H:%M:%S')}: {text}"


def write_all(descriptor: int, data: bytes) -> None:
    rest = memoryview(data)
    while rest:
        try:
            rest = rest[os.write(descriptor, rest) :]
        except BlockingIOError:  # some launchers leave their pipes in this mode
            time.sleep(0.005)


def open_channel(terminal: os.terminal_size | None) -> tuple[int, int]:
    """Return a pipe's ends, or a terminal's where the output is bound for a terminal."""
    if terminal is not None and sys.platform != "win32":
        with contextlib.suppress(OSError):
            reader, writer = os.openpty()
            tty.setraw(writer)
            size = struct.pack("4H", terminal.lines, terminal.columns, 0, 0)
            fcntl.ioctl(writer, termios.TIOCSWINSZ, size)
            return reader, writer
    return os.pipe()


class Screen:
    """A destination. A rank whose line is unfinished, such as a prompt, holds it for a while."""

    def __init__(self, descriptor: int) -> None:
        self._descriptor = descriptor
        self._turn = threading.Condition()
        self._holder: object = None
        self._held_until = 0.0
        self._waiting = 0

    def write(self, author: object, prefix: bytes, data: bytes, *, may_hold: bool = True) -> None:
        with self._turn:
            ends_line = data.endswith(b"\n")
            if self._holder is not author and not ends_line:
                self._turn.wait_for(lambda: not self._waiting, _HOLD_SECONDS)
            self._waiting += 1
            while self._holder not in (None, author) and self._held_until > time.monotonic():
                self._turn.wait(self._held_until - time.monotonic())
            self._waiting -= 1
            if prefix:
                data = prefix.join(_LINE_START.split(data))
            if self._holder is not author:
                data = (b"" if self._holder is None else b"\n") + prefix + data
                self._held_until = time.monotonic() + _HOLD_SECONDS
            # A progress bar draws itself again, and so loses nothing by being interrupted.
            if not may_hold or b"\r" in data:
                self._held_until = 0.0
            self._holder = None if ends_line else author
            self._turn.notify_all()
            write_all(self._descriptor, data)

    def say(self, text: str) -> None:
        with contextlib.suppress(OSError):
            self.write(self, b"", f"mlenv run: {text}\n".encode(errors="replace"))


class LogFiles:
    """The ranks' files. A disk is full for all of them at once, so that is said only once."""

    def __init__(self, complaints: Screen) -> None:
        self._complaints = complaints
        self._descriptors: dict[str, int] = {}  # by path
        self._lock = threading.Lock()
        self.has_lost_output = False

    def open(self, path: str) -> Callable[[bytes], None] | None:
        """Return what appends to the file; a rank's streams share it."""
        try:
            self._descriptors[path] = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o666)
        except OSError as error:
            self._complain(path, error)
            return None
        return functools.partial(self._write, path)

    def _write(self, path: str, data: bytes) -> None:
        try:
            write_all(self._descriptors[path], data)
        except OSError as error:
            self._complain(path, error)

    def flush(self) -> None:
        """NFS reports a full disk or quota only when a descriptor is closed."""
        for path, descriptor in self._descriptors.items():
            try:
                os.close(os.dup(descriptor))  # a copy, since a rank's child may still be writing
            except OSError as error:
                self._complain(path, error)

    def _complain(self, path: str, error: OSError) -> None:
        with self._lock:
            is_first, self.has_lost_output = not self.has_lost_output, True
        if is_first:
            self._complaints.say(
                f"cannot write to {path}: {error.strerror}. The ranks go on, but their logs are "
                "incomplete. Free some space, or name another --log-dir."
            )


class Relay:
    def __init__(
        self, source: int, screen: Screen, prefix: bytes | None, *, may_prompt: bool
    ) -> None:
        self._source, self._screen, self._prefix = source, screen, prefix
        self._may_prompt = may_prompt
        self._is_reading = False

    def start(self, log: Callable[[bytes], None] | None) -> None:
        self._log = log
        self.thread = start_thread("relay", self._run, "a rank's output is lost", self._discard)

    def _discard(self) -> None:
        while self._read():
            pass

    def _run(self) -> None:
        pending = bytearray()
        with contextlib.suppress(OSError):  # nobody reads on; closing tells the rank so
            while data := self._read():
                if self._log:
                    self._log(data)
                if self._prefix is None:
                    continue
                lines, newline, rest = data.rpartition(b"\n")
                if newline:
                    self._screen.write(self, self._prefix, bytes(pending) + lines + newline)
                    pending.clear()
                pending += rest
                is_bar = b"\r" in rest
                if pending and (self._may_prompt or is_bar or len(pending) > _LONGEST_LINE):
                    self._screen.write(self, self._prefix, bytes(pending))
                    pending.clear()
            if pending and self._prefix is not None:
                self._screen.write(self, self._prefix, bytes(pending), may_hold=False)
        os.close(self._source)

    def _read(self) -> bytes:
        self._is_reading = True
        try:
            return os.read(self._source, 1 << 16)
        except OSError:  # how a terminal ends
            return b""
        finally:
            self._is_reading = False

    def finish(self) -> None:
        """Wait for a slow reader, but not for a daemon that has kept the rank's end open."""
        self.thread.join(_HOLD_SECONDS)
        while self.thread.is_alive() and not self._is_reading:
            self.thread.join(_HOLD_SECONDS)

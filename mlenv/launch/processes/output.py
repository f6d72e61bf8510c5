"""Carries the ranks' output to one place, without mixing ranks within a line."""

from __future__ import annotations

import contextlib
import functools
import os
import re
import select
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
_TIME_FOR_NEWLINE = 0.05  # which an unbuffered `print()` writes apart from its text
_LONGEST_LINE = 1 << 24
_LARGEST_PIPE = 1 << 20
_WATCHS_WORDS = b"mlenv: "  # a rank cannot know whether its progress bar has ended a line
# After a newline or a lone carriage return, unless nothing follows.
_LINE_START = re.compile(rb"(?<=\n)(?=.)|(?<=\r)(?=[^\r\n])", re.DOTALL)


def launcher_line(text: str) -> str:
    """Return `text` as a line of `mlenv run`'s own, with the date and time. It has no newline."""
    return f"mlenv run: {time.strftime('%Y-%m-%d %H:%M:%S')}: {text}"


def write_all(descriptor: int, data: bytes) -> None:
    """Write all of `data`, however long the reader takes."""
    rest = memoryview(data)
    while rest:
        try:
            written = os.write(descriptor, rest)
            rest = rest[written:]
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
    """A destination that several authors write to, each from its own thread.

    One whose line is unfinished, such as a prompt, holds the screen for a while. After that, the
    next author ends the line for it.
    """

    def __init__(self, descriptor: int) -> None:
        self._descriptor = descriptor
        self._turn = threading.Condition()
        self._holder: object = None  # the author of the unfinished line, if there is one
        self._held_until = 0.0
        self._waiting = 0  # authors

    def write(self, author: object, prefix: bytes, data: bytes, *, may_hold: bool = True) -> None:
        """Write `data` when it is the author's turn, with `prefix` before each line."""
        ends_line = data.endswith(b"\n")
        with self._turn:
            if self._holder is not author and not ends_line:
                # It would hold the screen, so those who wait already go first.
                self._turn.wait_for(lambda: not self._waiting, _HOLD_SECONDS)
            self._wait_while_held(author)
            if prefix:
                data = prefix.join(_LINE_START.split(data))
            if self._holder is not author:  # so this begins a line
                data = prefix + data
                if self._holder is not None:
                    data = b"\n" + data
                self._held_until = time.monotonic() + _HOLD_SECONDS
            # A progress bar draws itself again, and so loses nothing by being interrupted.
            if not may_hold or b"\r" in data:
                self._held_until = 0.0
            self._holder = None if ends_line else author
            self._turn.notify_all()
            write_all(self._descriptor, data)

    def _wait_while_held(self, author: object) -> None:
        self._waiting += 1
        while self._holder not in (None, author) and self._held_until > time.monotonic():
            self._turn.wait(self._held_until - time.monotonic())
        self._waiting -= 1

    def say(self, text: str) -> None:
        """Write a line of the launcher's own."""
        with contextlib.suppress(OSError):
            self.write(self, b"", f"{launcher_line(text)}\n".encode(errors="replace"))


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
        """See that all is on the disk. NFS reports a full one only when a descriptor is closed."""
        for path, descriptor in self._descriptors.items():
            try:
                os.close(os.dup(descriptor))  # a copy, since a rank's child may still be writing
            except OSError as error:
                self._complain(path, error)

    def _complain(self, path: str, error: OSError) -> None:
        with self._lock:
            is_first = not self.has_lost_output
            self.has_lost_output = True
        if is_first:
            self._complaints.say(
                f"cannot write to {path}: {error.strerror}. The ranks go on, but their logs are "
                "incomplete. Free some space, or name another --log-dir."
            )


class Relay:
    """A thread that carries one stream of a rank to a screen, in whole lines where it can."""

    def __init__(
        self, source: int, screen: Screen, prefix: bytes | None, *, may_prompt: bool
    ) -> None:
        self._source = source
        self._screen = screen
        self._prefix = prefix  # None keeps the stream off the screen
        self._may_prompt = may_prompt  # so an unfinished line is shown
        self._log: Callable[[bytes], None] | None = None
        self._unfinished = bytearray()
        self._due: float | None = None  # when the unfinished line is shown
        self._carrying = threading.Lock()  # from a read until that is shown
        self._is_open = True
        self._is_in_line = False

    def start(self, log: Callable[[bytes], None] | None) -> None:
        """Start the thread, which also gives all that it reads to `log`."""
        self._log = log
        self._thread = start_thread("relay", self._run, "a rank's output is lost", self._discard)

    def catch_up(self) -> None:
        """Carry all that the rank has written by now. A child of it may go on writing."""
        if sys.platform == "win32":  # which cannot tell whether a pipe is empty
            self._thread.join(_HOLD_SECONDS)
            return
        with self._carrying, contextlib.suppress(OSError):
            carried = 0
            while self._is_open and carried < _LARGEST_PIPE and self._has_data(0):
                carried += self._carry()
            self._show_unfinished(may_hold=False)

    def wait_for_end(self) -> None:
        """Wait until no process can write any more."""
        self._thread.join()

    def _run(self) -> None:
        with contextlib.suppress(OSError):  # nobody reads on; closing tells the rank so
            while self._is_open:
                due = self._due
                self._has_data(None if due is None else due - time.monotonic())
                with self._carrying:
                    if self._is_open and self._has_data(0):
                        self._carry()
                    if self._due is not None and self._due <= time.monotonic():
                        self._show_unfinished(may_hold=True)
        with self._carrying:
            self._is_open = False
            os.close(self._source)

    def _has_data(self, seconds: float | None) -> bool:
        """Wait up to `seconds` for something to read, or for the stream's end."""
        if sys.platform == "win32":
            return True
        sources = select.poll()
        sources.register(self._source, select.POLLIN)
        return bool(sources.poll(None if seconds is None else max(0.0, 1000 * seconds)))

    def _carry(self) -> int:
        """Read once and pass that on. Return how many bytes it was."""
        data = self._read()
        if not data:
            self._is_open = False
            self._show_unfinished(may_hold=False)
            return 0
        if self._is_in_line and data.startswith(_WATCHS_WORDS):
            data = b"\n" + data
        self._is_in_line = not data.endswith(b"\n")
        if self._log is not None:
            self._log(data)
        self._show(data)
        return len(data)

    def _show(self, data: bytes) -> None:
        if self._prefix is None:
            return
        lines, newline, rest = data.rpartition(b"\n")
        if newline:
            self._unfinished += lines + newline
            self._show_unfinished(may_hold=True)
        self._unfinished += rest
        is_progress_bar = b"\r" in rest
        if is_progress_bar or len(self._unfinished) > _LONGEST_LINE:
            self._show_unfinished(may_hold=True)
        elif rest and self._may_prompt and self._due is None:
            self._due = time.monotonic() + _TIME_FOR_NEWLINE

    def _show_unfinished(self, *, may_hold: bool) -> None:
        self._due = None
        if self._unfinished and self._prefix is not None:
            self._screen.write(self, self._prefix, bytes(self._unfinished), may_hold=may_hold)
            self._unfinished.clear()

    def _discard(self) -> None:
        """Keep the rank from blocking on a full pipe."""
        self._is_open = False
        while self._read():
            pass

    def _read(self) -> bytes:
        try:
            return os.read(self._source, 1 << 16)
        except OSError:  # how a terminal ends
            return b""

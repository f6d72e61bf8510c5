"""Starts a process, forked or fresh, and gives it a role: a zygote, supervisor, store or rank.

The problem: a preloaded script's rank is a fork of a fork, yet it must leave through the
interpreter's own exit, which runs destructors and the exit handlers of C. Python gets there only by
leaving every frame, and those of the zygote and the supervisor were copied with the fork.

What does not work: an exception that unwinds them would run their `finally` blocks in each rank.
`Py_Exit()` from within them would put their frames into the tracebacks and warnings of the exit.

The solution: no role runs inside another. A role that forks returns, in the child, the role that
the child is to go on with. `run()`, at the bottom of the stack, then runs that one.
"""

from __future__ import annotations

import contextlib
import os
import pickle
import subprocess
import sys
import tempfile
import traceback
from collections.abc import Mapping, Sequence
from typing import NamedTuple, NoReturn, Protocol

from mlenv.core.printing import flush
from mlenv.core.process import after_fork
from mlenv.core.waiting import poll
from mlenv.launch.processes import python_private, system

_ENTRY = os.path.join(os.path.dirname(__file__), "entry.py")
_TIME_TO_DIE = 5.0

_closed_in_forks: set[int] = set()


class Role(Protocol):
    """What a process is started for. A fresh interpreter gets it as a pickle."""

    def run(self) -> Role | None:
        """Return None once done; in a child that it has forked, the child's role."""


class Streams(NamedTuple):
    """The descriptors that become a new process's standard ones."""

    stdin: int
    stdout: int
    stderr: int


class Child:
    """A process that this one has started. Each has a session of its own."""

    def __init__(
        self, pid: int, fresh: subprocess.Popen[bytes] | None = None, role_file: str = ""
    ) -> None:
        self.pid = pid
        self._fresh = fresh
        self._role_file = role_file

    def wait(self) -> int:
        """Return its status, which is negative for a signal."""
        if self._fresh:
            return self._fresh.wait()
        _, status = os.waitpid(self.pid, 0)
        return os.waitstatus_to_exitcode(status)

    def has_ended(self) -> bool:
        if self._fresh:
            return self._fresh.poll() is not None
        try:
            ended, _ = os.waitpid(self.pid, os.WNOHANG)
        except ChildProcessError:
            return True
        return ended != 0

    def kill(self) -> None:
        if not self.has_ended():
            system.send(self.pid, system.KILL)
        poll(self.has_ended, _TIME_TO_DIE)
        with contextlib.suppress(OSError):
            os.remove(self._role_file)  # it had not got as far as reading that


def run(role: Role) -> NoReturn:
    """Be `role`, and in each fork the role that it returns. Only a rank raises `SystemExit`."""
    next_role: Role | None = role
    try:
        while next_role is not None:
            next_role = next_role.run()
    except SystemExit:
        raise
    except BaseException:
        with contextlib.suppress(BaseException):
            os.write(2, traceback.format_exc().encode(errors="replace"))
        os._exit(1)
    os._exit(0)


# Forks


def fork(streams: Streams, keep: Sequence[int] = ()) -> Child | None:
    """Return the child in the parent, and None in the child, which then has `streams`.

    The child closes the originals of `streams`, except those in `keep`.
    """
    flush(sys.__stdout__, sys.__stderr__)
    pid = os.fork()
    if pid:
        return Child(pid)
    try:
        os.setsid()
        for number, descriptor in enumerate(streams):
            os.dup2(descriptor, number)
        system.close_all(set(streams) - {0, 1, 2, *keep})
    except BaseException:
        os._exit(1)  # the parent's handlers must not take this for the parent's error
    return None


def start_forked(role: Role, streams: Streams, keep: Sequence[int]) -> Child:
    """Fork the user's program for `role`. Neither the child nor its forks come back into it."""
    child = fork(streams, keep)
    if child is not None:
        return child
    try:
        run(role)
    finally:
        os._exit(1)


def close_in_forks(*descriptors: int) -> None:
    """Keep these ends of pipes from every fork, or their other ends would never see them close."""
    _closed_in_forks.update(descriptors)


def release(descriptor: int) -> None:
    """Undo `close_in_forks()`. This must come before closing, after which the number is reused."""
    _closed_in_forks.discard(descriptor)


@after_fork
def _close_in_fork() -> None:
    system.close_all(_closed_in_forks)
    _closed_in_forks.clear()


# Fresh interpreters


def start_fresh(
    role: Role,
    streams: Streams,
    *,
    keep: Sequence[int] = (),
    environ: Mapping[str, str] | None = None,
    directory: str | None = None,
) -> Child:
    """Run `role` in a fresh interpreter, which reads it from a file in `directory`.

    The interpreter also gets the descriptors in `keep`, where -1 stands for none.
    """
    file = write_role(role, directory)
    process = subprocess.Popen(
        _command(role, file),
        stdin=streams.stdin,
        stdout=streams.stdout,
        stderr=streams.stderr,
        pass_fds=[descriptor for descriptor in keep if descriptor >= 0],
        env=environ,
        start_new_session=system.IS_POSIX,
    )
    return Child(process.pid, process, file)


def start_program(command: Sequence[str], streams: Streams, environ: Mapping[str, str]) -> Child:
    """Start a command that dies with this process, which must not have started a thread yet."""

    def prepare() -> None:
        system.die_with_parent()
        system.hold_signals(False)

    process = subprocess.Popen(
        command,
        stdin=streams.stdin,
        stdout=streams.stdout,
        stderr=streams.stderr,
        env=environ,
        start_new_session=system.IS_POSIX,
        preexec_fn=prepare if system.IS_POSIX else None,
    )
    return Child(process.pid, process)


def _command(role: Role, file: str) -> list[str]:
    """Return the command line. This process's own follows, so that `ps` shows the job."""
    own = [_ENTRY, type(role).__name__, file]
    return [sys.executable, *python_private.interpreter_flags(), *own, *sys.orig_argv[1:]]


def write_role(role: Role, directory: str | None) -> str:
    """Write `sys.path` and `role` to a new file, and return its path."""
    descriptor, path = tempfile.mkstemp(prefix="mlenv-role-", dir=directory)
    with open(descriptor, "wb") as file:
        pickle.dump([entry for entry in sys.path if isinstance(entry, str)], file)
        pickle.dump(role, file)
    return path


def take_role(path: str) -> Role:
    """Read a role from its file, and remove that."""
    with open(path, "rb") as file:
        pickle.load(file)  # `sys.path`, which only a fresh interpreter needs
        role: Role = pickle.load(file)
    os.remove(path)
    return role

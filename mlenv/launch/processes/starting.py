"""The one way to start a process, forked or fresh. Its work is an object with a `run()`."""

from __future__ import annotations

import contextlib
import os
import pickle
import subprocess
import sys
import tempfile
import traceback
from collections.abc import Mapping, Sequence
from typing import NoReturn, Protocol

from mlenv.core.process import after_fork
from mlenv.core.threads import flush
from mlenv.core.waiting import poll
from mlenv.launch.processes import python_private, system

_ENTRY = os.path.join(os.path.dirname(__file__), "entry.py")

# Ends of pipes that no forked child may keep, or their other ends would never see them close.
private: set[int] = set()


class Role(Protocol):
    def run(self) -> None: ...


class ScriptExit(SystemExit):
    """Carries a rank up through the frames that forked it, into the interpreter's own exit.

    So no `with` or `finally` that cleans up may stand between a zygote's start and a rank's.
    """


class Child:
    def __init__(self, pid: int, fresh: subprocess.Popen[bytes] | None = None, file: str = ""):
        self.pid, self._fresh, self._file = pid, fresh, file

    def wait(self) -> int:
        """Return its status, which is negative for a signal."""
        if self._fresh:
            return self._fresh.wait()
        return os.waitstatus_to_exitcode(os.waitpid(self.pid, 0)[1])

    def has_ended(self) -> bool:
        if self._fresh:
            return self._fresh.poll() is not None
        try:
            return os.waitpid(self.pid, os.WNOHANG)[0] != 0
        except ChildProcessError:
            return True

    def kill(self) -> None:
        if not self.has_ended():
            system.send(self.pid, system.KILL)
        poll(self.has_ended, 5)
        with contextlib.suppress(OSError):
            os.remove(self._file)  # it had not got as far as reading that


def start(
    role: Role,
    standard: Sequence[int],
    *,
    fork: bool,
    keep: Sequence[int] = (),
    environ: Mapping[str, str] | None = None,
    directory: str | None = None,
) -> Child:
    """Run `role` in a new session, with `standard` as its stdin, stdout and stderr.

    A fresh interpreter gets `environ`, the descriptors in `keep`, and its role through `directory`.
    """
    if fork:
        return Child(_fork(role, standard, keep))
    file = store(role, directory)
    process = subprocess.Popen(
        _command(role, file),
        stdin=standard[0],
        stdout=standard[1],
        stderr=standard[2],
        pass_fds=[descriptor for descriptor in keep if descriptor >= 0],
        env=environ,
        start_new_session=system.IS_POSIX,
    )
    return Child(process.pid, process, file)


def become(role: Role, environ: Mapping[str, str], directory: str) -> NoReturn:
    """Replace this process by a fresh interpreter that runs `role`."""
    os.execve(sys.executable, _command(role, store(role, directory)), environ)


def _command(role: Role, file: str) -> list[str]:
    """This process's own arguments follow, so that `ps` shows which job the new one is of."""
    own = [_ENTRY, type(role).__name__, file]
    return [sys.executable, *python_private.interpreter_flags(), *own, *sys.orig_argv[1:]]


def store(role: Role, directory: str | None) -> str:
    """Write `role` to a file, and return its path."""
    descriptor, path = tempfile.mkstemp(prefix="mlenv-role-", dir=directory)
    with open(descriptor, "wb") as file:
        pickle.dump([entry for entry in sys.path if isinstance(entry, str)], file)
        pickle.dump(role, file)
    return path


def take(path: str) -> Role:
    """Read a role from its file, and remove that."""
    with open(path, "rb") as file:
        pickle.load(file)
        role: Role = pickle.load(file)
    os.remove(path)
    return role


def _fork(role: Role, standard: Sequence[int], keep: Sequence[int]) -> int:
    flush(sys.__stdout__, sys.__stderr__)
    if pid := os.fork():
        return pid
    try:
        os.setsid()
        for number, descriptor in enumerate(standard):
            os.dup2(descriptor, number)
        system.close_all(set(standard) - {0, 1, 2, *keep})
        role.run()
        os._exit(0)
    except ScriptExit:
        raise
    except BaseException:
        with contextlib.suppress(BaseException):
            os.write(2, traceback.format_exc().encode(errors="replace"))
        os._exit(1)


def close_private(descriptor: int) -> None:
    private.discard(descriptor)
    os.close(descriptor)


@after_fork
def _close_all_private() -> None:
    system.close_all(private)
    private.clear()

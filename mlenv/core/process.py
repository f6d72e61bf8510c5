"""What only the operating system knows of a process, and of the descriptors that it holds."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING

from mlenv.core.values import Environment

if TYPE_CHECKING:
    import socket

_STATE_COLUMN = 0
_PARENT_COLUMN = 1


def environment() -> Environment:
    """Return a copy of `os.environ`, with the facts that launchers go by."""
    # Not `dict(os.environ)`, which fails if another thread deletes a variable meanwhile.
    texts = {}
    for name in list(os.environ):
        text = os.environ.get(name)
        if text is not None:
            texts[name] = text
    hostname = os.uname().nodename if hasattr(os, "uname") else None
    return Environment(texts, hostname=hostname, peer_pid=_peer_pid)


def startup_environment() -> Environment:
    """Return the variables that the process started with; none where the system cannot tell."""
    entries = read_proc("self/environ").split("\0")
    return Environment(dict(entry.split("=", 1) for entry in entries if "=" in entry))


def working_directory() -> str | None:
    try:
        return os.getcwd()
    except OSError:  # it has been deleted
        return None


def after_fork(in_child: Callable[[], object]) -> None:
    """Have each forked child call `in_child`. Windows has no fork."""
    if hasattr(os, "register_at_fork"):
        os.register_at_fork(after_in_child=in_child)


def read_proc(path: str) -> str:
    """Return a file below /proc; nothing if the process is gone, or the system has no such file."""
    try:
        with open(f"/proc/{path}", "rb") as file:
            return os.fsdecode(file.read())
    except OSError:
        return ""


def _stat(task: int | str, column: int) -> str:
    """Return a column of the task's `stat` file, counted from after its name, which is any text."""
    _, _, after_name = read_proc(f"{task}/stat").rpartition(")")
    columns = after_name.split()
    return columns[column] if column < len(columns) else ""


def task_state(task: int | str) -> str:
    """Return the letter that Linux has for a process or thread, such as S for asleep."""
    return _stat(task, _STATE_COLUMN)


def loaded_library(prefix: str, *, or_by_ancestor: bool = False) -> str | None:
    """Return the path of a shared library that this process has loaded, by its name's start."""
    path = _library_of("self", prefix)
    if path is not None or not or_by_ancestor:
        return path
    ancestor = _stat("self", _PARENT_COLUMN)
    while path is None and ancestor not in ("", "0"):
        path = _library_of(ancestor, prefix)
        ancestor = _stat(ancestor, _PARENT_COLUMN)
    return path


def _library_of(pid: str, prefix: str) -> str | None:
    lines = read_proc(f"{pid}/maps").split("\n")
    paths = (line.split(maxsplit=5)[-1] for line in lines if line)
    return next((path for path in paths if os.path.basename(path).startswith(prefix)), None)


@contextlib.contextmanager
def borrowed_socket(descriptor: int) -> Iterator[socket.socket]:
    """Use a socket that something else owns, and leave it open."""
    import socket

    was_blocking = os.get_blocking(descriptor)
    connection = socket.socket(fileno=descriptor)
    try:
        connection.setblocking(was_blocking)  # a default timeout has changed that
        yield connection
    finally:
        connection.detach()


def peer_of(connection: socket.socket) -> tuple[int, int]:
    """Return the ids of the process at the other end of a Unix socket, and of its user."""
    import socket

    credentials = connection.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12)
    pid, user, _ = memoryview(credentials).cast("I")
    return pid, user


def _peer_pid(descriptor: str) -> int | None:
    try:
        with borrowed_socket(int(descriptor)) as connection:
            pid, _ = peer_of(connection)
            return pid
    except (OSError, ValueError, OverflowError, AttributeError):
        return None

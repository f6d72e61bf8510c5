"""What only the operating system knows of a process, and of the descriptors that it holds."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING

from mlenv.core.values import Environment

if TYPE_CHECKING:
    import socket


def environment() -> Environment:
    """Return a copy of `os.environ`, with the facts that launchers go by."""
    # Not `dict(os.environ)`, which fails if another thread deletes a variable meanwhile.
    texts = {name: text for name in list(os.environ) if (text := os.environ.get(name)) is not None}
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
    columns = read_proc(f"{task}/stat").rpartition(")")[2].split()  # the name before is any text
    return columns[column] if column < len(columns) else ""


def task_state(task: int | str) -> str:
    """Return the letter that Linux has for a process or thread, such as S for asleep."""
    return _stat(task, 0)


def loaded_library(prefix: str, *, or_by_ancestor: bool = False) -> str | None:
    """Return the path of a shared library that this process has loaded, by its name's start."""
    pid = "self"
    while pid not in ("", "0"):
        for line in filter(None, read_proc(f"{pid}/maps").split("\n")):
            if os.path.basename(path := line.split(maxsplit=5)[-1]).startswith(prefix):
                return path
        pid = _stat(pid, 1) if or_by_ancestor else ""
    return None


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
            return peer_of(connection)[0]
    except (OSError, ValueError, OverflowError, AttributeError):
        return None

"""What a caller asks of a supervisor, and the directory through which the answers come back."""

from __future__ import annotations

import os
import pickle
import sys
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from mlenv.registry.state import state


class Streams(NamedTuple):
    """The descriptors that a supervisor is given."""

    lifeline: int  # a byte is a signal to pass on; the end of it means that the caller is gone
    stdout: int
    stderr: int
    stdin: int  # for rank 0; -1 if there is none
    listener: int  # the store's socket, likewise


@dataclass
class Job:
    environs: list[dict[str, str]]  # one for each rank of this node
    start_method: str
    path: list[str] = field(default_factory=lambda: list(sys.path))
    argv: list[str] = field(default_factory=lambda: list(sys.argv))
    # A function's ranks leave a result each, and are ended sooner than a script's.
    is_function: bool = True
    time_limit: float | None = None
    prefixes: list[bytes] | None = None
    terminals: tuple[os.terminal_size | None, os.terminal_size | None] = (None, None)
    one_destination: bool = False  # stdout and stderr end up in the same place
    working_directory: str = field(default_factory=os.getcwd)
    # Where `.env` is looked for next, so that the ranks find the one that the caller does.
    import_directory: str | None = field(default_factory=lambda: state.data.import_directory)


@dataclass
class Failure:
    index: int
    time: float
    status: int  # as `subprocess` gives it: negative for a signal
    summary: str = ""
    traceback: str = ""
    is_echo: bool = False  # a broken connection, which another rank's end would explain
    exception: bytes = b""


@dataclass
class Outcome:
    failures: list[Failure]  # the cause comes first
    overdue: list[int]  # the ranks that still ran at the time limit


class Folder:
    """A job's private directory."""

    def __init__(self, path: str) -> None:
        self.path = path

    def file(self, name: str, index: int | None = None) -> str:
        return os.path.join(self.path, name if index is None else f"{name}-{index}")

    def has(self, name: str, index: int | None = None) -> bool:
        return os.path.exists(self.file(name, index))

    def put(
        self, name: str, index: int | None, item: object, dump: Callable[..., None] = pickle.dump
    ) -> None:
        """Write a file that no reader ever sees half of."""
        path = self.file(name, index)
        with open(f"{path}.part", "wb") as file:
            dump(item, file)
        os.replace(f"{path}.part", path)

    def get(self, name: str, index: int | None = None) -> Any:
        with open(self.file(name, index), "rb") as file:
            return pickle.load(file)

    def stack(self, index: int) -> str:
        try:
            with open(self.file("stack", index), errors="replace") as file:
                return file.read().strip()
        except OSError:
            return ""


# What a rank runs. It is given the folder, the rank's index and the store's socket.
Work = Callable[[Folder, int, int], None]

"""What a caller asks of a supervisor, and the directory through which the answers come back."""

from __future__ import annotations

import contextlib
import os
import pickle
import sys
import tempfile
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from mlenv.launch.preloading import Preload
from mlenv.registry.state import state


class Streams(NamedTuple):
    """The descriptors that a supervisor is given."""

    lifeline: int  # a byte is a signal to pass on; the end of it means that the caller is gone
    stdout: int
    stderr: int
    outcome: int  # -1 on Windows, where it goes through the folder
    stdin: int  # for rank 0; -1 if there is none
    listener: int  # the store's socket, likewise


class Output(NamedTuple):
    """Where one rank's stdout and stderr go."""

    prefixes: tuple[bytes | None, ...] = (b"", b"")  # None keeps a stream off the console
    log: str | None = None


@dataclass
class Job:
    environs: list[dict[str, str]]  # one for each rank of this node
    start_method: str
    path: list[str] = field(default_factory=lambda: list(sys.path))
    argv: list[str] = field(default_factory=lambda: list(sys.argv))
    # A function's ranks leave a result each, and are ended sooner than a script's.
    is_function: bool = True
    is_program: bool = False  # perhaps a shell script, whose child does the work
    time_limit: float | None = None
    shutdown_timeout: float = 2.0  # from SIGTERM to SIGKILL
    preload: Preload = field(default_factory=Preload)
    outputs: list[Output] | None = None
    terminals: tuple[os.terminal_size | None, os.terminal_size | None] = (None, None)
    one_destination: bool = False  # stdout and stderr end up in the same place
    working_directory: str = field(default_factory=os.getcwd)
    # Where `.env` is looked for next, so that the ranks find the one that the caller does.
    import_directory: str | None = field(default_factory=lambda: state.data.import_directory)

    def output(self, index: int) -> Output:
        return self.outputs[index] if self.outputs else Output()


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
    problem: str = ""  # why no rank was started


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

    def failure(self, index: int) -> Failure | None:
        with contextlib.suppress(OSError):  # there is none, or someone has cleaned TMPDIR
            failure: Failure = self.get("failure", index)
            return failure
        return None

    def is_first(self, name: str) -> bool:
        """Return True to one rank only, as long as the directory can be written."""
        try:
            os.mkdir(self.file(name))
        except OSError as error:
            return not isinstance(error, FileExistsError)
        return True

    def stack(self, index: int) -> str:
        try:
            with open(self.file("stack", index), errors="replace") as file:
                return file.read().strip()
        except OSError:
            return ""


@contextlib.contextmanager
def new_folder() -> Iterator[Folder]:
    with tempfile.TemporaryDirectory(prefix="mlenv-", ignore_cleanup_errors=True) as directory:
        yield Folder(directory)


# What a rank runs. It is given the folder, the rank's index and the store's socket.
Work = Callable[[Folder, int, int], None]

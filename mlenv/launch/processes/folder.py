"""The directory through which a job's processes on one node pass files to each other."""

from __future__ import annotations

import contextlib
import os
import pickle
import tempfile
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import IO

# Files of the whole job.
CALL = "call"  # the function that `spawn()` was given, with its arguments
OUTCOME = "outcome"  # from the supervisor, where it cannot be handed a pipe for that
PIDS = "pids"  # of the ranks, by index
# Marks of the whole job.
CANNOT_MEET = "cannot-meet"  # a rank is gone or about to be, so `init()` need not wait
FAILING = "failing"  # the ranks are being ended for a failure
# Files of each rank.
RESULT = "result"  # what its function has returned
FAILURE = "failure"  # what it has raised
STACK = "stack"  # its dump by `faulthandler`
WHERE = "where"  # its latest `whereabouts.Note`
EXIT_STATUS = "exit-status"
STOP_REASON = "stop-reason"  # why `should_stop()` has told it to stop
# Marks of each rank.
NEVER_STOPPED = "never-stopped"  # its script asked `should_stop()`, and was never told to
SCRIPT_ENDED = "script-ended"  # without an exception, though perhaps by `sys.exit(1)`


@dataclass(frozen=True)
class Folder:
    """A job's private directory. An entry has one of the names above, and perhaps a rank's index.

    A file holds a pickle unless its writer is named above, and a mark only exists or not.
    """

    path: str

    def file(self, name: str, index: int | None = None) -> str:
        """Return an entry's path."""
        return os.path.join(self.path, name if index is None else f"{name}-{index}")

    def has(self, name: str, index: int | None = None) -> bool:
        return os.path.exists(self.file(name, index))

    def put(
        self,
        name: str,
        index: int | None,
        item: object,
        dump: Callable[[object, IO[bytes]], None] = pickle.dump,
    ) -> None:
        """Write a file that no reader ever sees half of."""
        path = self.file(name, index)
        with open(f"{path}.part", "wb") as file:
            dump(item, file)
        os.replace(f"{path}.part", path)

    def get(self, name: str, index: int | None = None) -> object:
        with open(self.file(name, index), "rb") as file:
            return pickle.load(file)

    def mark(self, name: str, index: int | None = None) -> None:
        """Set a mark. It is a directory, which takes no descriptor and one call to make."""
        with contextlib.suppress(OSError):  # it is there already, or someone has cleaned TMPDIR
            os.mkdir(self.file(name, index))

    def time_of(self, name: str, index: int | None = None) -> float | None:
        """Return the Unix time at which a mark was set, or None if it has not been."""
        try:
            return os.path.getmtime(self.file(name, index))
        except OSError:
            return None

    def stack(self, index: int | None) -> str:
        """Return a rank's dump by `faulthandler`, or nothing."""
        try:
            with open(self.file(STACK, index), errors="replace") as file:
                return file.read().strip()
        except OSError:
            return ""


@contextlib.contextmanager
def new_folder() -> Iterator[Folder]:
    """Make a folder, and remove it after the block."""
    with tempfile.TemporaryDirectory(prefix="mlenv-", ignore_cleanup_errors=True) as directory:
        yield Folder(directory)

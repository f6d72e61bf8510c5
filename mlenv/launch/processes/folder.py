"""The directory through which a job's processes on one node pass files to each other."""

from __future__ import annotations

import contextlib
import os
import pickle
import tempfile
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import IO

from mlenv.launch.processes.failure import Failure

FAILING = "failing"  # marked in the folder as soon as the ranks are being ended for a failure
CANNOT_MEET = "cannot-meet"  # a rank is gone or about to be, so `init()` need not wait

RAN_TO_END = "ran-to-end"  # a rank's script asked `should_stop()`, and was never told to


@dataclass(frozen=True)
class Folder:
    """A job's private directory."""

    path: str

    def file(self, name: str, index: int | None = None) -> str:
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

    def failure(self, index: int) -> Failure | None:
        with contextlib.suppress(OSError):  # there is none, or someone has cleaned TMPDIR
            if isinstance(failure := self.get("failure", index), Failure):
                return failure
        return None

    def mark(self, name: str, index: int | None = None) -> bool:
        """Return True to the first process only, as long as the directory can be written."""
        try:
            os.mkdir(self.file(name, index))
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

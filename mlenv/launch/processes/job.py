"""What a caller asks of a supervisor, and how answers come back."""

from __future__ import annotations

import contextlib
import os
import pickle
import signal
import sys
import tempfile
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import IO, Literal, NamedTuple

from mlenv.launch.processes import system
from mlenv.launch.processes.preloading import Preload
from mlenv.registry.state import state

StartMethod = Literal["forkserver", "spawn", "fork"]
ERROR_FILE = "TORCHELASTIC_ERROR_FILE"
# Marks in a job's folder.
CANNOT_MEET = "cannot-meet"  # a rank is gone or about to be, so `init()` need not wait
RAN_TO_END = "ran-to-end"  # a rank's script asked `should_stop()`, and was never told to


class RankSetup(NamedTuple):
    environ: dict[str, str]
    argv: list[str]
    prefixes: tuple[bytes | None, ...] = (b"", b"")  # None keeps stdout or stderr off the console
    log: str | None = None


@dataclass(frozen=True)
class LocalJob:
    """One start of this node's ranks."""

    work: Work
    # A function's ranks leave a result each. A program may be a shell, whose child does the work.
    kind: Literal["function", "script", "program"]
    ranks: list[RankSetup]
    start_method: StartMethod
    environ: dict[str, str]  # what the ranks have in common, and so the zygote's
    preload: Preload | None  # None if not even torch is imported before the fork
    time_limit: float | None = None
    shutdown_timeout: float = 2.0  # from SIGTERM to SIGKILL
    waits_for_sender: bool = False  # a SIGTERM from outside does not start that timeout
    held_signals: tuple[int, ...] = ()  # each rank gets these once it has a handler for them
    terminals: tuple[os.terminal_size | None, os.terminal_size | None] = (None, None)
    one_destination: bool = False  # stdout and stderr end up in the same place
    path: list[str] = field(default_factory=lambda: list(sys.path))
    working_directory: str = field(default_factory=os.getcwd)
    # Where `.env` is looked for next, so that the ranks find the one that the caller does.
    import_directory: str | None = field(default_factory=lambda: state.data.import_directory)

    @property
    def is_function(self) -> bool:
        return self.kind == "function"


@dataclass
class Failure:
    index: int
    time: float
    status: int  # as `subprocess` gives it: negative for a signal
    summary: str = ""
    traceback: str = ""
    is_consequence: bool = False  # a broken connection, which another rank's end would explain
    exception: bytes = b""
    stall: str = ""  # it left at the stall limit, with this sentence on the rank at fault

    @property
    def is_crash(self) -> bool:
        """Tell whether this is more than what a SIGTERM to the job may lead to."""
        has_raised = bool(self.summary) and not self.is_consequence
        return (
            has_raised or bool(self.stall) or (self.status < 0 and -self.status != signal.SIGTERM)
        )

    def ending(self) -> str:
        """Return the rest of a sentence that begins with the rank."""
        if self.summary:
            return f"raised {self.summary.splitlines()[0]}"
        if self.status >= 0:
            return f"exited with status {self.status}" + ("" if self.status else ", too early")
        name = system.signal_name(-self.status)
        return f"was killed by {name}" + ", perhaps for lack of memory" * (name == "SIGKILL")


@dataclass
class Outcome:
    failures: list[Failure]  # the cause comes first
    unfinished: list[int]  # the ranks that still ran at the time limit, or when told to end
    problem: str = ""  # why no rank was started
    ran_to_end: bool = False  # every rank has ended well, and `should_stop()` had not told it to
    has_lost_output: bool = False  # a log file could not be written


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


# What a rank runs. It is given the folder, the rank's index and the store's socket.
Work = Callable[[Folder, int, int], None]


@dataclass(frozen=True)
class Layout:
    sizes: Sequence[int]  # of ranks, by node
    node_rank: int
    master_addr: str
    master_port: int
    run_id: str
    interface: str | None = None  # for gloo

    @property
    def ranks(self) -> range:
        first = sum(self.sizes[: self.node_rank])
        return range(first, first + self.sizes[self.node_rank])


def new_run_id(prefix: str = "mlenv") -> str:
    return f"{prefix}-{os.urandom(6).hex()}"

"""What a caller asks of a supervisor."""

from __future__ import annotations

import os
import sys
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from mlenv.launch.processes.folder import Folder
from mlenv.launch.processes.preloading import Preload
from mlenv.registry.state import state

StartMethod = Literal["forkserver", "spawn", "fork"]
ERROR_FILE = "TORCHELASTIC_ERROR_FILE"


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


# What a rank runs. It is given the folder, the rank's index and the store's socket.
Work = Callable[[Folder, int, int], None]

"""What a caller asks of a supervisor."""

from __future__ import annotations

import os
import sys
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from mlenv.launch.processes import system
from mlenv.launch.processes.folder import Folder
from mlenv.launch.processes.preloading import Preload
from mlenv.registry.state import state

ERROR_FILE = "TORCHELASTIC_ERROR_FILE"  # where `@record`, and the watch, say why a rank has left

StartMethod = Literal["forkserver", "spawn", "fork"]
# What a rank runs that is no command. It gets the folder, its index and the store's socket.
Work = Callable[[Folder, int, int], None]


class RankSetup(NamedTuple):
    """What differs between a job's ranks."""

    environ: dict[str, str]
    argv: list[str]
    prefixes: tuple[bytes | None, ...] = (b"", b"")  # of stdout and stderr; None hides that one
    log: str | None = None  # the path of a file that gets both


@dataclass(frozen=True)
class LocalJob:
    """One start of this node's ranks. A rank's *index* is its place in `ranks`."""

    work: Work | None  # None for a program, which is never forked
    kind: Literal["function", "script", "program"]
    ranks: list[RankSetup]
    start_method: StartMethod
    environ: dict[str, str]  # what the ranks have in common, and so the zygote's
    preload: Preload | None  # None if the zygote does not even import torch
    interpreter: tuple[str, ...] = ()  # what goes before a script's `argv`, such as `python -u`
    time_limit: float | None = None
    shutdown_timeout: float = 2.0  # from SIGTERM to SIGKILL
    waits_for_sender: bool = False  # a SIGTERM from outside does not start that timeout
    held_signals: tuple[int, ...] = ()  # each rank gets these once it has a handler for them
    # For stdout and stderr: the size of the terminal that it ends up on, if it does.
    terminals: tuple[os.terminal_size | None, os.terminal_size | None] = (None, None)
    one_destination: bool = False  # stdout and stderr end up in the same place
    path: list[str] = field(default_factory=lambda: list(sys.path))
    working_directory: str = field(default_factory=os.getcwd)
    # Where `.env` is looked for next, so that the ranks find the one that the caller does.
    import_directory: str | None = field(default_factory=lambda: state.data.import_directory)

    @property
    def is_function(self) -> bool:
        """Tell whether it is one of `spawn()`, whose ranks leave a result each."""
        return self.kind == "function"

    @property
    def is_script(self) -> bool:
        """Tell whether it is a Python file or module of `mlenv run`."""
        return self.kind == "script"

    @property
    def is_program(self) -> bool:
        """Tell whether it is any other command. That may be a shell, whose child does the work."""
        return self.kind == "program"

    @property
    def has_zygote(self) -> bool:
        """Tell whether the supervisor is forked from one, however it then starts the ranks."""
        if self.is_function:
            return self.start_method == "forkserver"
        return system.CAN_FORK_SAFELY

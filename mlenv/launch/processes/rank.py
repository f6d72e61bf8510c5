"""How a rank's process starts, and the life of one that is forked or runs a function."""

from __future__ import annotations

import atexit
import faulthandler
import gc
import os
import signal
import sys
from dataclasses import dataclass
from typing import NoReturn

from mlenv.core.native_threads import wait_for_native_threads
from mlenv.detection.torchrun import CALLED_OFF
from mlenv.job.stop_requests import requests
from mlenv.launch.processes import (
    exit_notes,
    standard_streams,
    starting,
    startup_hook,
    system,
    uncaught,
)
from mlenv.launch.processes.folder import CANNOT_MEET, FAILURE, STACK, Folder
from mlenv.launch.processes.local_job import LocalJob, RankSetup
from mlenv.launch.processes.preloading import imports
from mlenv.launch.processes.script_notes import watch_rank
from mlenv.launch.processes.short_exit import exit_quickly
from mlenv.launch.processes.startup_hook.sitecustomize import dump_stacks_to
from mlenv.registry.state import state


@dataclass(frozen=True)
class Rank:
    """A rank. It is also the role of one that is not simply a command."""

    job: LocalJob
    folder: Folder
    index: int  # its number on this node
    listener: int  # the store's socket; -1 if there is none

    @property
    def _setup(self) -> RankSetup:
        return self.job.ranks[self.index]

    @property
    def _environ(self) -> dict[str, str]:
        return self._setup.environ | {CALLED_OFF: self.folder.file(CANNOT_MEET)}

    def start(self, streams: starting.Streams) -> starting.Child | None:
        """Start the rank's process, and return that; in a forked rank itself, None."""
        job = self.job
        environ = self._environ
        if job.start_method != "spawn":
            return starting.fork(streams, keep=[self.listener])
        if job.is_function:
            return starting.start_fresh(
                self, streams, keep=[self.listener], environ=environ, directory=self.folder.path
            )
        if job.is_script:
            environ |= startup_hook.for_script(environ, self.folder, self.index)
        else:
            environ |= startup_hook.for_program(environ)
        return starting.start_program([*job.interpreter, *self._setup.argv], streams, environ)

    def run(self) -> NoReturn:
        inherited_modules = set(sys.modules)
        self._start_afresh()
        self._prepare_exit()
        status = self._work()
        if self._exits_quickly(status):
            exit_quickly(status, inherited_modules)
        if self.job.start_method != "spawn":
            # The zygote froze what it imported, and frozen objects are never collected. Whatever
            # they hold would stay open at the exit, and nanobind would report them as leaks.
            atexit.register(gc.unfreeze)
        sys.exit(status)

    def _exits_quickly(self, status: int) -> bool:
        """Tell whether to skip the interpreter's exit, which a script always goes through."""
        if not self.job.is_function:
            return False
        # A fork is meant to be quick, and a failure must not wait for threads.
        return self.job.start_method != "spawn" or status != 0

    def _start_afresh(self) -> None:
        """Make a forked process look like one that has just started."""
        system.die_with_parent()
        standard_streams.reopen("utf-8" if self.job.is_function else None)
        system.unbuffer_c_output()
        state.forget_parent()
        requests.forget()
        self._replace_environment()
        signal.set_wakeup_fd(-1)
        system.reset_signal_handlers()
        _seed_apart()
        if self.job.start_method == "fork" and "torch" in sys.modules:
            sys.modules["torch"].set_num_threads(1)  # OpenMP's threads did not come along
        gc.enable()

    def _replace_environment(self) -> None:
        changes: dict[str, str | None] = dict.fromkeys(os.environ)  # None deletes a variable
        changes.update(imports.applied_to(self._environ))
        state.start_afresh(changes, self.job.import_directory)

    def _prepare_exit(self) -> None:
        atexit.register(wait_for_native_threads)
        faulthandler.disable()  # a fork has its parent's
        dump_stacks_to(self.folder.file(STACK, self.index), system.STACK_SIGNAL or 0)

    def _work(self) -> int:
        """Do the job's work, and return the status to exit with."""
        assert self.job.work is not None
        pid = os.getpid()  # a child that the script has forked comes back here too
        status = 0
        try:
            os.chdir(self.job.working_directory)
            sys.path[:] = imports.path or self.job.path
            sys.argv[:] = self._setup.argv
            if self.job.is_script:
                sys.orig_argv[:] = [*self.job.interpreter, *sys.argv]
                watch_rank(self.folder, self.index)
            system.hold_signals(False)
            self.job.work(self.folder, self.index, self.listener)
        except BaseException as error:
            status = self._report(error, is_rank=os.getpid() == pid)
        if os.getpid() == pid:
            exit_notes.note_whether_stopped(self.folder, self.index)
        return status

    def _report(self, error: BaseException, *, is_rank: bool) -> int:
        """Tell of what the work has raised, and return the status to exit with."""
        is_function = self.job.is_function
        status = uncaught.exit_status(error)
        if status != 0 and is_rank:
            exit_notes.note_failure(self.folder, self.index, error, is_function=is_function)
        if is_function and self.folder.has(FAILURE, self.index):
            return status  # `spawn()` raises it, with the traceback
        return uncaught.report(error)


def _seed_apart() -> None:
    """Seed the preloaded random generators anew. `random` does that by itself after a fork."""
    if "torch" in sys.modules:
        sys.modules["torch"].default_generator.seed()
    if "numpy.random" in sys.modules:
        sys.modules["numpy.random"].seed()

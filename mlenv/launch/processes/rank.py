"""The life of a rank's process, around the work that it was started for."""

from __future__ import annotations

import atexit
import contextlib
import ctypes
import faulthandler
import functools
import gc
import io
import os
import signal
import sys
from collections.abc import Collection
from dataclasses import dataclass, replace
from typing import NoReturn

from mlenv.core.threads import flush
from mlenv.detection.torchrun import CALLED_OFF
from mlenv.job.stop_requests import requests
from mlenv.launch.processes import python_private, starting, system, uncaught
from mlenv.launch.processes.exit_notes import note_failure, note_whether_stopped
from mlenv.launch.processes.folder import CANNOT_MEET, Folder
from mlenv.launch.processes.hidden_modules import HiddenModules
from mlenv.launch.processes.local_job import LocalJob
from mlenv.launch.processes.preloading import imports
from mlenv.launch.processes.starting import ScriptExit
from mlenv.registry.state import state

_replaced_streams: list[object] = []  # kept, since one may close its descriptor when it goes


@dataclass(frozen=True)
class Rank:
    job: LocalJob
    folder: Folder
    index: int
    listener: int  # the store's socket; -1 if there is none

    def run(self) -> None:
        job, inherited_modules = self.job, set(sys.modules)
        self._start_afresh()
        self._prepare_exit()
        status = self._work_with_hidden_modules() if job.kind == "script" else self._work()
        # A fork of the user's program must not go on in it. A failure must not wait for threads.
        gains_time = status or job.start_method == "forkserver"
        if job.is_function and (
            job.start_method == "fork" or (gains_time and python_private.CAN_RUN_EXIT_HANDLERS)
        ):
            _exit_quickly(status, inherited_modules)
        if job.start_method != "spawn":
            # The zygote froze what it imported, and frozen objects are never collected. Whatever
            # they hold would stay open at the exit, and nanobind would report them as leaks.
            atexit.register(gc.unfreeze)
        raise ScriptExit(status)

    def _start_afresh(self) -> None:
        """Make a forked process look like one that has just started."""
        job, setup = self.job, self.job.ranks[self.index]
        system.die_with_parent()
        _replace_streams("utf-8" if job.is_function else None)
        system.unbuffer_c_output()
        state.forget_parent()
        requests.forget()
        environ = imports.applied_to(setup.environ) | {CALLED_OFF: self.folder.file(CANNOT_MEET)}
        state.start_afresh(dict.fromkeys(os.environ) | environ, job.import_directory)
        signal.set_wakeup_fd(-1)
        for number in system.HELD:
            default = signal.default_int_handler if number == signal.SIGINT else signal.SIG_DFL
            if not system.stays_ignored(number):
                signal.signal(number, default)
        if torch := sys.modules.get("torch"):
            torch.default_generator.seed()  # `random` does this by itself after a fork
            if job.start_method == "fork":
                torch.set_num_threads(1)  # OpenMP's threads did not come along
        if "numpy.random" in sys.modules:
            sys.modules["numpy.random"].seed()
        gc.enable()

    def _work_with_hidden_modules(self) -> int:
        start_again = functools.partial(self._start_again, list(sys.path))
        modules = HiddenModules(imports, start_again)
        modules.hide()
        status = self._work()
        modules.reveal_all()
        return status

    def _start_again(self, path: list[str]) -> NoReturn:
        """Run the script from its first line, in a fresh interpreter with this process's id."""
        system.hold_signals(True)
        sys.path[:] = path
        rank = replace(self, job=replace(self.job, start_method="spawn"))
        starting.become(rank, self.job.ranks[self.index].environ, self.folder.path)

    def _prepare_exit(self) -> None:
        # Gloo's threads need the GIL to free the last collective's tensors. A destructor that
        # joined one then would wait for ever, and finalisation would abort it.
        atexit.register(system.wait_for_native_threads)
        if self.job.is_function:
            stack = os.open(self.folder.file("stack", self.index), os.O_WRONLY | os.O_CREAT)
            faulthandler.enable(stack)
            if system.STACK_SIGNAL:
                faulthandler.register(system.STACK_SIGNAL, stack)

    def _work(self) -> int:
        job, folder, index, pid = self.job, self.folder, self.index, os.getpid()
        try:
            os.chdir(job.working_directory)
            sys.path[:], sys.argv[:] = job.path, job.ranks[index].argv
            system.hold_signals(False)
            job.work(folder, index, self.listener)
        except BaseException as error:
            status = uncaught.exit_status(error)
            if status and os.getpid() == pid:  # a child that the script forked ends here too
                note_failure(folder, index, error, is_function=job.is_function)
            if not (job.is_function and folder.has("failure", index)):
                status = uncaught.report(error)
        else:
            status = 0
        if os.getpid() == pid:
            note_whether_stopped(folder, index, status)
        return status


def _replace_streams(encoding: str | None) -> None:
    """Open the standard streams anew. Each line goes out at once, as on a terminal."""
    old = (sys.__stdin__, sys.__stdout__, sys.__stderr__)
    _replaced_streams.extend([*old, sys.stdin, sys.stdout, sys.stderr])
    for number, name in enumerate(("stdin", "stdout", "stderr")):
        mode = "w" if number else "r"
        raw = io.FileIO(number, mode, closefd=False)
        raw.name = f"<{name}>"
        is_direct = number > 0 and getattr(old[number], "write_through", False)
        stream = io.TextIOWrapper(
            raw if is_direct else io.BufferedWriter(raw) if number else io.BufferedReader(raw),
            encoding or getattr(old[number], "encoding", None),
            getattr(old[number], "errors", None),
            newline="\n" if system.IS_POSIX else None,
            line_buffering=True,
            write_through=is_direct,
        )
        vars(stream)["mode"] = mode
        setattr(sys, name, stream)
        setattr(sys, f"__{name}__", stream)


# The short exit of a function's rank

# From the outside in, so that each layer can write its end to the next; gzip's lies in between.
_LAYERS: dict[type, int] = {
    io.TextIOWrapper: 1,
    io.BufferedWriter: 3,
    io.BufferedRandom: 3,
    io.FileIO: 4,
}


def _exit_quickly(status: int, inherited_modules: Collection[str]) -> NoReturn:
    """Finish what the rank itself has begun, in less time than Python's exit takes for torch."""
    try:
        if not status:
            python_private.join_threads()
        python_private.run_exit_handlers()
        flush(sys.stdout, sys.stderr, sys.__stdout__, sys.__stderr__)
        for item in sorted(_unclosed(), key=_layer):
            ctypes.pythonapi.PyObject_CallFinalizer(ctypes.py_object(item))
        # An extension's object, such as a video writer, closes only when it is let go.
        for name in sys.modules.keys() - inherited_modules:
            del sys.modules[name]
        gc.collect()
        flush(sys.stdout, sys.stderr, sys.__stdout__, sys.__stderr__)
        if system.IS_POSIX:
            ctypes.CDLL(None).fflush(None)
    finally:
        os._exit(status)


def _unclosed() -> list[object]:
    objects = gc.get_objects()
    kinds = {id(type(item)): type(item) for item in objects}  # a metaclass may forbid more
    found = {key for key, kind in kinds.items() if any("__del__" in vars(k) for k in kind.__mro__)}
    return [item for item in objects if id(type(item)) in found and not _is_best_left(item)]


def _is_best_left(item: object) -> bool:
    """A daemon thread may be blocked in a file that is read, or still run a coroutine."""
    if isinstance(item, io.IOBase) and type(item) in (*_LAYERS, io.BufferedReader):
        with contextlib.suppress(Exception):
            return item.closed or item.fileno() <= 2 or not item.writable()
    return type(item).__name__ == "coroutine" or "asyncio" in str(type(item).__module__)


def _layer(item: object) -> int:
    return _LAYERS.get(type(item), 2 if issubclass(type(item), io.IOBase) else 0)

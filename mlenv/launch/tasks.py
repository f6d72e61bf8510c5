"""The work that a rank can be given: a function, a script, a program, or counting GPUs."""

from __future__ import annotations

import builtins
import os
import runpy
import signal
import subprocess
import sys
import time
import types
import zipfile
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from importlib.machinery import SourceFileLoader
from typing import Any

from mlenv.errors import SpawnError
from mlenv.launch import packing, rank, system
from mlenv.launch.job import Folder


@dataclass(frozen=True)
class Call:
    function: Callable[..., object]
    args: Sequence[Any]
    kwargs: Mapping[str, Any]
    backend: str | None

    def __call__(self, folder: Folder, index: int, listener: int) -> None:
        from mlenv.rendezvous import hosting
        from mlenv.runtime.startup import init

        size, store = int(os.environ["WORLD_SIZE"]), None
        if index == 0:
            host, port = os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"])
            store = hosting.serve(host, port, listener if listener >= 0 else None)
        with init(self.backend):
            try:
                _leave_result(folder, index, self._call())
            except BaseException as error:
                rank.note_failure(folder, index, error, with_exception=True)
                raise
        # The others may still need the store. If one fails, the supervisor ends this wait.
        pause = 0.0005
        while store and not all(folder.has("result", other) for other in range(size)):
            time.sleep(pause)
            pause = min(pause * 1.5, 0.05)

    def _call(self) -> object:
        try:
            return self.function(*self.args, **self.kwargs)
        except SystemExit as leaving:
            if leaving.code not in (None, 0):
                raise
            return None


def _leave_result(folder: Folder, index: int, result: object) -> None:
    try:
        folder.put("result", index, result, packing.dump)
    except OSError as error:
        raise SpawnError(
            f"Cannot store the result in {folder.path}: {error}. Set TMPDIR to a place with room."
        ) from None
    except Exception as error:
        raise SpawnError(
            f"The result, a {type(result).__name__}, cannot be pickled: {error}. "
            "Return plain data or tensors."
        ) from None


def count_gpus(folder: Folder, index: int, listener: int) -> None:
    """Counting may start CUDA, after which a process cannot fork ranks. So it is a job too."""
    from mlenv.runtime.device import visible_gpus

    folder.put("result", index, visible_gpus())


@dataclass(frozen=True)
class Script:
    target: str
    is_module: bool

    def __call__(self, folder: Folder, index: int, listener: int) -> None:
        main = sys.modules["__main__"] = types.ModuleType("__main__")
        vars(main)["__builtins__"] = builtins
        if self.is_module:
            vars(main).update(runpy.run_module(self.target, run_name="__main__", alter_sys=True))
        elif is_bundle(self.target):
            vars(main).update(runpy.run_path(self.target, run_name="__main__"))
        else:
            path = main.__file__ = os.path.abspath(self.target)
            loader = main.__loader__ = SourceFileLoader("__main__", path)
            exec(compile(loader.get_data(path), path, "exec", dont_inherit=True), vars(main))


@dataclass(frozen=True)
class Program:
    command: Sequence[str]

    def __call__(self, folder: Folder, index: int, listener: int) -> None:
        if not system.IS_POSIX:
            sys.exit(subprocess.call(self.command))
        for number in (signal.SIGPIPE, signal.SIGXFSZ):  # which Python ignores
            signal.signal(number, signal.SIG_DFL)
        os.execvp(self.command[0], list(self.command))


def is_bundle(path: str) -> bool:
    return os.path.isdir(path) or zipfile.is_zipfile(path)

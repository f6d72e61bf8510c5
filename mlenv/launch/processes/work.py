"""What a rank can be given: a function, a script, a module, a program, or counting GPUs."""

from __future__ import annotations

import builtins
import importlib.machinery
import importlib.util
import os
import signal
import subprocess
import sys
import types
import zipfile
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

from mlenv.core.waiting import poll
from mlenv.errors import SpawnError
from mlenv.launch.processes import packing, system
from mlenv.launch.processes.exit_notes import note_failure
from mlenv.launch.processes.folder import Folder
from mlenv.runtime.device import visible_gpus
from mlenv.runtime.startup import init


@dataclass(frozen=True)
class Call:
    function: Callable[..., object]
    args: Sequence[object]
    kwargs: Mapping[str, object]
    backend: str | None

    def __call__(self, folder: Folder, index: int, listener: int) -> None:
        from mlenv.rendezvous import hosting  # which loads torch

        size, store = int(os.environ["WORLD_SIZE"]), None
        if index == 0:
            host, port = os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"])
            store = hosting.serve(host, port, listener if listener >= 0 else None)
        with init(self.backend):
            try:
                _leave_result(folder, index, self._call())
            except BaseException as error:
                note_failure(folder, index, error, is_function=True)
                raise
        if store:  # the others may still need it. If one fails, the supervisor ends this wait.
            poll(lambda: all(folder.has("result", n) for n in range(size)), None)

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


def run_stored_call(folder: Folder, index: int, listener: int) -> None:
    """Only the rank unpickles a call, since that imports the user's modules."""
    call = folder.get("call")
    assert isinstance(call, Call)
    call(folder, index, listener)


def count_gpus(folder: Folder, index: int, listener: int) -> None:
    """Counting may start CUDA, after which a process cannot fork ranks. So it is a job too."""
    folder.put("result", index, visible_gpus())


def run_program(folder: Folder, index: int, listener: int) -> None:
    if not system.IS_POSIX:
        sys.exit(subprocess.call(sys.argv))
    for number in (signal.SIGPIPE, signal.SIGXFSZ):  # which Python ignores
        signal.signal(number, signal.SIG_DFL)
    os.execvp(sys.argv[0], sys.argv)


# `runpy`'s public functions run code in a module that they take away afterwards. Threads and exit
# handlers still need `__main__`, to pickle the script's classes for one.


def run_script(folder: Folder, index: int, listener: int) -> None:
    main, path = _new_main(), os.path.abspath(sys.argv[0])
    if is_bundle(path):
        _run_spec(importlib.machinery.PathFinder.find_spec("__main__", [path]), "__main__", main)
        return
    main.__file__, vars(main)["__cached__"] = path, None
    if path.endswith(".pyc"):
        main.__loader__ = compiled = importlib.machinery.SourcelessFileLoader("__main__", path)
        exec(compiled.get_code("__main__") or "", vars(main))
    else:
        main.__loader__ = loader = importlib.machinery.SourceFileLoader("__main__", path)
        exec(compile(loader.get_data(path), path, "exec", dont_inherit=True), vars(main))


def run_module(folder: Folder, index: int, listener: int) -> None:
    main, name, sys.argv[0] = _new_main("-m"), sys.argv[0], "-m"
    spec = importlib.util.find_spec(name)
    if spec and spec.submodule_search_locations is not None:
        name = f"{name}.__main__"
        spec = importlib.util.find_spec(name)
    sys.argv[0] = (spec and spec.origin) or name
    _run_spec(spec, name, main)


def _new_main(*flags: str) -> types.ModuleType:
    main = sys.modules["__main__"] = types.ModuleType("__main__")
    vars(main)["__builtins__"] = builtins
    sys.orig_argv[:] = sys.executable, *flags, *sys.argv
    system.set_command_line(sys.orig_argv)
    return main


def _run_spec(
    spec: importlib.machinery.ModuleSpec | None, name: str, main: types.ModuleType
) -> None:
    get_code = getattr(spec and spec.loader, "get_code", None)
    if spec is None or get_code is None or (code := get_code(spec.name)) is None:
        raise ModuleNotFoundError(f"No module named {name!r} that can be run", name=name)
    main.__spec__, main.__loader__, main.__package__ = spec, spec.loader, spec.parent
    main.__file__, vars(main)["__cached__"] = spec.origin, spec.cached
    exec(code, vars(main))


def is_bundle(path: str) -> bool:
    return os.path.isdir(path) or zipfile.is_zipfile(path)

"""What a rank can be given: a function, a script, a module, a program, or counting GPUs."""

from __future__ import annotations

import builtins
import os
import signal
import subprocess
import sys
import types
import zipfile
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from importlib.machinery import SourceFileLoader, SourcelessFileLoader

from mlenv.core.waiting import poll
from mlenv.errors import SpawnError
from mlenv.launch.processes import packing, python_private, startup_hook, system
from mlenv.launch.processes.exit_notes import note_failure
from mlenv.launch.processes.folder import CALL, RESULT, Folder
from mlenv.runtime.device import visible_gpus
from mlenv.runtime.startup import init


@dataclass(frozen=True)
class Call:
    """The work of a rank of `spawn()`: a function, called between `init()` and its end."""

    function: Callable[..., object]
    args: Sequence[object]
    kwargs: Mapping[str, object]
    backend: str | None

    def __call__(self, folder: Folder, index: int, listener: int) -> None:
        from mlenv.rendezvous import hosting  # which loads torch

        size = int(os.environ["WORLD_SIZE"])
        store = None
        if index == 0:
            host = os.environ["MASTER_ADDR"]
            port = int(os.environ["MASTER_PORT"])
            store = hosting.serve(host, port, listener if listener >= 0 else None)
        with init(self.backend):
            try:
                _leave_result(folder, index, self._call())
            except BaseException as error:
                note_failure(folder, index, error, is_function=True)
                raise
        if store:  # the others may still need it. If one fails, the supervisor ends this wait.
            poll(lambda: all(folder.has(RESULT, rank) for rank in range(size)), None)

    def _call(self) -> object:
        try:
            return self.function(*self.args, **self.kwargs)
        except SystemExit as leaving:
            if leaving.code not in (None, 0):
                raise
            return None


def _leave_result(folder: Folder, index: int, result: object) -> None:
    try:
        folder.put(RESULT, index, result, packing.dump)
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
    """Run the call in the folder. Only a rank unpickles it, which imports the user's modules."""
    call = folder.get(CALL)
    assert isinstance(call, Call)
    call(folder, index, listener)


def count_gpus(folder: Folder, index: int, listener: int) -> None:
    """Leave the number of GPUs as the result. A process that has counted may be unfit to fork."""
    folder.put(RESULT, index, visible_gpus())


def run_program(folder: Folder, index: int, listener: int) -> None:
    """Become the program that `sys.argv` names."""
    startup_hook.install()
    if not system.IS_POSIX:
        sys.exit(subprocess.call(sys.argv))
    for number in (signal.SIGPIPE, signal.SIGXFSZ):  # which Python ignores
        signal.signal(number, signal.SIG_DFL)
    os.execvp(sys.argv[0], sys.argv)


def run_module(folder: Folder, index: int, listener: int) -> None:
    """Run the module that `sys.argv` names, as `python -m` does."""
    name = sys.argv[0]
    _new_main("-m")
    sys.argv[0] = "-m"  # while the module is looked for
    python_private.run_module_as_main(name, sets_argv=True)


def run_script(folder: Folder, index: int, listener: int) -> None:
    """Run the file that `sys.argv` names, as `python` does.

    `runpy.run_path()` would take `__main__` away while threads and exit handlers still need it.
    """
    path = os.path.abspath(sys.argv[0])
    main = _new_main()
    if is_bundle(path):  # which is first in `sys.path`
        python_private.run_module_as_main("__main__", sets_argv=False)
        return
    names = vars(main)
    names["__file__"] = path
    names["__cached__"] = None
    if path.endswith(".pyc"):
        names["__loader__"] = SourcelessFileLoader("__main__", path)
        code = names["__loader__"].get_code("__main__")
    else:
        names["__loader__"] = SourceFileLoader("__main__", path)
        source = names["__loader__"].get_data(path)
        code = compile(source, path, "exec", dont_inherit=True)  # the loader would cache it
    exec(code, names)


def is_bundle(path: str) -> bool:
    """Tell whether `path` is a directory or an archive, whose `__main__.py` Python would run."""
    return os.path.isdir(path) or zipfile.is_zipfile(path)


def _new_main(*flags: str) -> types.ModuleType:
    """Return an empty `__main__`, and give this process the command line of a plain `python`."""
    main = types.ModuleType("__main__")
    vars(main)["__builtins__"] = builtins
    sys.modules["__main__"] = main
    sys.orig_argv[:] = [sys.executable, *flags, *sys.argv]
    system.set_command_line(sys.orig_argv)
    return main

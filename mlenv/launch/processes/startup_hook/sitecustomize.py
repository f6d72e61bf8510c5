"""Python imports this when it starts. That may be any Python 3, with or without mlenv.

It loads no module then, since the script may have one of its own by that name. mlenv is imported
along with `torch.distributed`, or at the exit of a script that has failed.
"""

import atexit
import faulthandler
import os
import sys

FOLDER = os.path.dirname(os.path.abspath(__file__))
NOTES = "MLENV_RUN_NOTES"  # the rank's index, and the folder for its notes
STACKS = "MLENV_RUN_STACKS"  # the signal that asks for its stacks, and the file for them


class _Hook:
    """A finder that finds nothing. It is on `sys.meta_path` to learn of torch's import."""

    def __init__(self, notes: str) -> None:
        self._notes = notes
        self._pid = os.getpid()
        self._has_watch = False

    def find_spec(self, name: str, path: object = None, target: object = None) -> None:
        if name == "torch.distributed":
            self.watch()

    def watch(self) -> None:
        if self._has_watch or os.getpid() != self._pid:
            return
        self._has_watch = True
        try:
            from mlenv.launch.processes import script_notes

            script_notes.watch(self._notes)
        except Exception as error:
            if self._notes:  # any other Python need not have mlenv
                os.write(2, ("mlenv: this rank cannot be watched: " + ascii(error) + "\n").encode())

    def leave(self) -> None:
        error = getattr(sys, "last_value", None)
        if isinstance(error, KeyboardInterrupt):
            return  # Python is about to die of SIGINT, and an import can make it forget that
        is_worth_import = error is not None or "mlenv" in sys.modules
        if not self._notes or not is_worth_import or os.getpid() != self._pid:
            return
        try:
            from mlenv.launch.processes import script_notes
        except Exception:  # the status tells without a note
            return
        script_notes.at_exit(self._notes)


def _leave_the_paths() -> None:
    sys.path[:] = [each for each in sys.path if each != FOLDER]
    sys.path_importer_cache.pop(FOLDER, None)
    folders = os.environ.pop("PYTHONPATH", FOLDER).split(os.pathsep)
    if folders != [FOLDER]:
        os.environ["PYTHONPATH"] = os.pathsep.join(each for each in folders if each != FOLDER)


def dump_stacks_to(path: str, signal: int) -> None:
    """Have a crash, and that signal unless it is 0, leave the stacks of all threads there."""
    descriptor = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_APPEND)
    if not faulthandler.is_enabled():  # or the user has asked for them on stderr
        faulthandler.enable(descriptor)
    if signal:
        faulthandler.register(signal, descriptor)


def _install() -> None:
    if STACKS in os.environ:
        signal, _, path = os.environ.pop(STACKS).partition(" ")
        dump_stacks_to(path, int(signal))
    hook = _Hook(os.environ.pop(NOTES, ""))
    atexit.register(hook.leave)
    if "torch.distributed" in sys.modules:  # a `.pth` file has imported it
        hook.watch()
    else:
        sys.meta_path.insert(0, hook)


def _run_the_hidden_hook() -> None:
    """Import the `sitecustomize` that Python would have found without this one."""
    del sys.modules[__name__]
    __import__(__name__)  # Python takes an ImportError here to mean that there is none


if __name__ == "sitecustomize":
    _leave_the_paths()
    _install()
    _run_the_hidden_hook()

"""Notes how the script of a plain `python` has ended, for the `startup_hook`.

Nothing of the script's is replaced for that, such as `sys.excepthook`. Python itself keeps an
uncaught exception in `sys.last_value`. The status of `sys.exit()` is known only to the parent.
"""

from __future__ import annotations

import functools
import sys
import threading

from mlenv.core.native_threads import wait_for_native_threads
from mlenv.job.observer import watch_this_process
from mlenv.launch.processes import exit_notes
from mlenv.launch.processes.folder import SCRIPT_ENDED, Folder


def watch(notes: str) -> None:
    """Watch this process. Its script's end is noted at once, since the exit may take long."""
    watch_this_process(on_tick=functools.partial(_note_if_ended, notes) if notes else None)


def at_exit(notes: str) -> None:
    """Run as the last exit handler."""
    _note_end(notes)
    exit_notes.note_whether_stopped(*_place_of(notes))
    wait_for_native_threads()


def _place_of(notes: str) -> tuple[Folder, int]:
    index, _, path = notes.partition(" ")
    return Folder(path), int(index)


def _note_if_ended(notes: str) -> None:
    if not threading.main_thread().is_alive():
        _note_end(notes)


def _note_end(notes: str) -> None:
    folder, index = _place_of(notes)
    error = _uncaught_error()
    if error is None:
        folder.mark(SCRIPT_ENDED, index)
    else:
        exit_notes.note_failure(folder, index, error, is_function=False)


def _uncaught_error() -> BaseException | None:
    """Return the last error, unless a program such as pytest has caught it and put it there."""
    error: BaseException | None = getattr(sys, "last_value", None)
    if error is None or error.__traceback__ is None:  # a script's `SyntaxError` has none
        return error
    outermost = error.__traceback__.tb_frame.f_globals.get("__name__")
    return error if outermost in ("__main__", "runpy") else None

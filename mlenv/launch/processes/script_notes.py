"""What the `startup_hook` does in a rank: notes where its script is, and how that has ended.

Nothing of the script's is replaced for that, such as `sys.excepthook`. Python itself keeps an
uncaught exception in `sys.last_value`. The status of `sys.exit()` is known only to the parent.
"""

from __future__ import annotations

import sys
import threading

from mlenv.core.native_threads import wait_for_native_threads
from mlenv.job import limit_exit, whereabouts
from mlenv.job.observer import watch_this_process
from mlenv.launch.processes import exit_notes
from mlenv.launch.processes.folder import SCRIPT_ENDED, STACK, WHERE, Folder


def watch(notes: str) -> None:
    """Watch this process. Without `notes`, it has no launcher to tell anything."""
    if notes:
        watch_rank(*_place_of(notes))
    else:
        watch_this_process()


def watch_rank(folder: Folder, index: int) -> None:
    """Watch a rank. Its script's end is noted at once, since the exit may take long."""
    writer = whereabouts.Writer(folder.file(WHERE, index))
    limit_exit.stack_file = folder.file(STACK, index)

    def on_tick() -> None:
        if threading.main_thread().is_alive():
            writer.tick()
        else:
            _note_end(folder, index)

    watch_this_process(on_tick)


def at_exit(notes: str) -> None:
    """Run as the last exit handler."""
    folder, index = _place_of(notes)
    _note_end(folder, index)
    exit_notes.note_whether_stopped(folder, index)
    wait_for_native_threads()


def _place_of(notes: str) -> tuple[Folder, int]:
    index, _, path = notes.partition(" ")
    return Folder(path), int(index)


def _note_end(folder: Folder, index: int) -> None:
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

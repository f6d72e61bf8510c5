"""The names of CPython's that are not public, each with a way to do without it."""

from __future__ import annotations

import atexit
import contextlib
import subprocess
import threading
import weakref

CAN_RUN_EXIT_HANDLERS = hasattr(atexit, "_run_exitfuncs") and hasattr(atexit, "_clear")


def interpreter_flags() -> list[str]:
    """Return this interpreter's flags, such as `-O`, or none."""
    return list(getattr(subprocess, "_args_from_interpreter_flags", list)())


def join_threads() -> None:
    """As at the interpreter's exit, which also tells the threads of executors to end."""
    with contextlib.suppress(RuntimeError):  # forked from an executor's own thread
        getattr(threading, "_shutdown", bool)()


def run_exit_handlers() -> None:
    if CAN_RUN_EXIT_HANDLERS:
        atexit._run_exitfuncs()


def forget_exit_handlers() -> None:
    if CAN_RUN_EXIT_HANDLERS:
        atexit._clear()
        weakref.finalize._registered_with_atexit = False  # type: ignore[attr-defined]


def forget_finalizers() -> None:
    """Keep those of `weakref.finalize` that exist now from running at the exit."""
    for finalizer in list(getattr(weakref.finalize, "_registry", ())):
        finalizer.atexit = False

"""CPython's private names that starting and ending a rank needs. 3.10 to 3.15 have them all."""

from __future__ import annotations

import atexit
import contextlib
import runpy
import subprocess
import threading
import weakref


def interpreter_flags() -> list[str]:
    """Return this interpreter's flags, such as `-O`."""
    return list(subprocess._args_from_interpreter_flags())  # type: ignore[attr-defined]


def run_module_as_main(name: str, *, sets_argv: bool) -> None:
    """Run a module in the present `__main__`, by the function that `python -m` calls.

    The public functions of `runpy` use a module that they take away afterwards. Threads and exit
    handlers still need it then, to pickle the script's classes for one.
    """
    runpy._run_module_as_main(name, alter_argv=sets_argv)  # type: ignore[attr-defined]


def join_threads() -> None:
    """Wait for threads as the interpreter's exit does, which tells those of executors to end."""
    with contextlib.suppress(RuntimeError):  # forked from an executor's own thread
        threading._shutdown()  # type: ignore[attr-defined]


def run_exit_handlers() -> None:
    atexit._run_exitfuncs()


def forget_exit_handlers() -> None:
    """Keep the `atexit` handlers that exist now from running."""
    atexit._clear()
    weakref.finalize._registered_with_atexit = False  # type: ignore[attr-defined]


def forget_finalizers() -> None:
    """Keep those of `weakref.finalize` that exist now from running at the exit."""
    for finalizer in list(weakref.finalize._registry):  # type: ignore[attr-defined]
        finalizer.atexit = False

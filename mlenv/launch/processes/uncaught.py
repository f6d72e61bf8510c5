"""Treats an exception that a rank's work has not caught as the interpreter would.

The interpreter cannot be left to it: it would show mlenv's frames above the script's.
"""

from __future__ import annotations

import os
import signal
import sys
import traceback
from pathlib import Path

OUR_CODE = str(Path(__file__).parents[2]) + os.sep


def exit_status(error: BaseException) -> int:
    """Return the status with which `python` would exit after `error`."""
    if isinstance(error, KeyboardInterrupt):
        return 128 + signal.SIGINT
    if not isinstance(error, SystemExit):
        return 1
    if error.code is None:
        return 0
    if isinstance(error.code, int):
        return error.code % 256
    return 1


def without_our_frames(error: BaseException) -> BaseException:
    """Make the error's traceback begin in the user's code, and return the error."""
    frames = error.__traceback__
    while frames and frames.tb_frame.f_code.co_filename.startswith(OUR_CODE):
        frames = frames.tb_next
    return error.with_traceback(frames)


def report(error: BaseException) -> int:
    """Print `error` through `sys.excepthook`. Return the exit status, which the hook may set."""
    if isinstance(error, SystemExit):
        if not isinstance(error.code, int | None):
            print(error.code, file=sys.stderr)
        return exit_status(error)
    error = without_our_frames(error)
    _leave_for_exit_handlers(error)
    frames = error.__traceback__
    try:
        sys.excepthook(type(error), error, frames)
    except SystemExit as leaving:
        return report(leaving)
    except BaseException as hooks_error:
        hooks_error.__suppress_context__ = True  # which follows
        print("Error in sys.excepthook:", file=sys.stderr)
        traceback.print_exception(without_our_frames(hooks_error))
        print("\nOriginal exception was:", file=sys.stderr)
        sys.__excepthook__(type(error), error, frames)
    return exit_status(error)


def _leave_for_exit_handlers(error: BaseException) -> None:
    sys.last_type = type(error)
    sys.last_value = error
    sys.last_traceback = error.__traceback__
    vars(sys)["last_exc"] = error  # from Python 3.12

"""Says where in the user's code a stack stands."""

from __future__ import annotations

import os
import sys
import traceback
from collections.abc import Iterable
from types import FrameType

from mlenv.errors import short_path

_LIBRARIES = {"torch", "mlenv", *sys.stdlib_module_names}


def of_thread(thread: int) -> str:
    frame = sys._current_frames().get(thread)
    return _describe(traceback.walk_stack(frame) if frame else ())


def of_error(error: BaseException) -> str:
    return _describe(reversed(list(traceback.walk_tb(error.__traceback__))))


def _describe(innermost_first: Iterable[tuple[FrameType, int]]) -> str:
    places = [
        (short_path(frame.f_code.co_filename), line, frame.f_code.co_name)
        for frame, line in innermost_first
        if frame.f_globals.get("__name__", "").partition(".")[0] not in _LIBRARIES
    ]
    # The user's own code may be installed too.
    places = [place for place in places if f"-packages{os.sep}" not in place[0]] or places
    if not places:
        return "an unknown line"
    (path, line, function), *callers = places
    if function == "<module>":
        return f"{path}:{line}"
    caller = f", from {callers[0][0]}:{callers[0][1]}" if callers else ""
    return f"{path}:{line} in {function}{caller}"

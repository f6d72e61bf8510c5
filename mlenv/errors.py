"""The errors that mlenv raises, and how it points at the user's code."""

from __future__ import annotations

import os
import re
import sys
import warnings
from collections.abc import Sequence
from types import FrameType
from typing import NamedTuple

STALL_STATUS = 124  # with which ranks exit at the stall limit, as `timeout` has it
_PACKAGE = os.path.dirname(__file__) + os.sep


class MlenvError(Exception):
    """The base of every error that mlenv raises."""

    def __init__(self, *args: object, check: str = "settings") -> None:
        super().__init__(*args)
        self.check = check  # the one of `mlenv doctor` that this fails


class ConfigError(MlenvError, ValueError):
    """A value is malformed, or at odds with another."""


class AlreadySetError(MlenvError, ValueError):
    """A field was assigned twice in one process."""


class NotSetError(MlenvError, RuntimeError):
    """Nothing supplies a value that has no default."""


class PresentRank(NamedTuple):
    rank: int
    host: str
    torch_version: str


class RendezvousError(MlenvError, RuntimeError):
    """The ranks could not find each other."""

    def __init__(
        self,
        *args: object,
        check: str = "roll call",
        is_relayed: bool = False,
        is_consequence: bool = False,
        present: Sequence[PresentRank] = (),
    ) -> None:
        super().__init__(*args, check=check)
        self.is_relayed = is_relayed  # the rank that took the roll has raised it too
        self.is_consequence = is_consequence  # it only follows from another rank's end
        self.is_echo = is_consequence  # its name in 0.2.0
        self.present = present  # known to the rank that took the roll


class SpawnError(MlenvError, RuntimeError):
    """A rank that `spawn()` started has failed."""


def short_path(path: str) -> str:
    """Return `path` relative to the working directory if it lies below it."""
    try:
        return path.removeprefix(os.getcwd() + os.sep)
    except OSError:
        return path


def _nearest_user_frame() -> tuple[FrameType, int]:
    frame, depth = sys._getframe(1), 1
    while frame.f_back and (
        frame.f_code.co_filename.startswith(_PACKAGE)
        or frame.f_globals.get("__name__") in ("contextlib", "torch._dynamo.eval_frame")
    ):
        frame, depth = frame.f_back, depth + 1
    return frame, depth


def calling_frame() -> FrameType:
    """Return the frame of the user's call into mlenv."""
    return _nearest_user_frame()[0]


def call_site() -> str:
    """Return `file:line` of the user's call into mlenv."""
    frame = calling_frame()
    return f"{short_path(frame.f_code.co_filename)}:{frame.f_lineno}"


def warn(message: str) -> None:
    """Warn at the user's call into mlenv."""
    warnings.warn(f"mlenv: {message}", stacklevel=_nearest_user_frame()[1])


_BROKEN_CONNECTION = re.compile(
    "connection (closed|reset|was likely closed)|broken pipe|remote process exited"
    "|ncclRemoteError|failed to recv|socket closed",
    re.IGNORECASE,
)
_TIMEOUT = re.compile("timed out waiting|operation timed out|application timeout", re.IGNORECASE)


def is_broken_connection(error: BaseException) -> bool:
    if isinstance(error, RendezvousError):
        return error.is_consequence
    is_torchs = type(error).__module__.startswith(("builtins", "torch"))
    return (
        isinstance(error, RuntimeError)
        and is_torchs
        and bool(_BROKEN_CONNECTION.search(str(error)))
    )


def is_failed_collective(error: BaseException) -> bool:
    """Also for an error that a framework has wrapped around torch's."""
    for cause in (error, error.__cause__ or error.__context__):
        if isinstance(cause, RuntimeError) and (
            is_broken_connection(cause) or _TIMEOUT.search(str(cause))
        ):
            return True
    return False

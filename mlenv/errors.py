"""The errors that mlenv raises, and how it points at the user's code."""

from __future__ import annotations

import os
import re
import sys
import warnings
from collections.abc import Sequence
from types import FrameType
from typing import NamedTuple

from mlenv.core.secrets import mask

STALL_STATUS = 124  # the exit status at the stall limit, as the `timeout` command has it
PACKAGE = os.path.dirname(__file__) + os.sep
_WRAPPERS = ("contextlib", "torch._dynamo.eval_frame")  # these call mlenv on the user's behalf


class MlenvError(Exception):
    """The base of every error that mlenv raises. Its message holds no declared secret.

    Attributes:
        check: the row of `mlenv doctor` that this error fails.
    """

    def __init__(self, *args: object, check: str = "settings") -> None:
        super().__init__(*(mask(each) if isinstance(each, str) else each for each in args))
        self.check = check


class ConfigError(MlenvError, ValueError):
    """A value is malformed, or at odds with another."""


class AlreadySetError(MlenvError, ValueError):
    """A field was assigned twice in one process."""


class NotSetError(MlenvError, RuntimeError):
    """Nothing supplies a value that has no default."""


class PresentRank(NamedTuple):
    """A rank that did come to a roll call that has failed."""

    rank: int
    host: str
    torch_version: str


class RendezvousError(MlenvError, RuntimeError):
    """The ranks could not find each other.

    Attributes:
        is_relayed: the rank that took the roll has raised this error too.
        is_consequence: it only follows from another rank's end.
        present: the ranks that came. Only the rank that took the roll knows them.
    """

    def __init__(
        self,
        *args: object,
        check: str = "roll call",
        is_relayed: bool = False,
        is_consequence: bool = False,
        present: Sequence[PresentRank] = (),
    ) -> None:
        super().__init__(*args, check=check)
        self.is_relayed = is_relayed
        self.is_consequence = is_consequence
        self.present = present


class SpawnError(MlenvError, RuntimeError):
    """A rank that `spawn()` started has failed."""


def short_path(path: str) -> str:
    """Return `path` relative to the working directory if it lies below it."""
    try:
        return path.removeprefix(os.getcwd() + os.sep)
    except OSError:
        return path


# Pointing at the user's code


def _is_users(frame: FrameType) -> bool:
    is_ours = frame.f_code.co_filename.startswith(PACKAGE)
    return not is_ours and frame.f_globals.get("__name__") not in _WRAPPERS


def _nearest_user_frame() -> tuple[FrameType, int]:
    """Return the frame, and its `stacklevel` as the caller of this function counts it."""
    frame = sys._getframe(1)
    stacklevel = 1
    while frame.f_back is not None and not _is_users(frame):
        frame = frame.f_back
        stacklevel += 1
    return frame, stacklevel


def calling_frame() -> FrameType:
    """Return the frame of the user's call into mlenv."""
    frame, _ = _nearest_user_frame()
    return frame


def call_site() -> str:
    """Return `file:line` of the user's call into mlenv."""
    return site_of(calling_frame())


def site_of(frame: FrameType) -> str:
    return f"{short_path(frame.f_code.co_filename)}:{frame.f_lineno}"


def warn(message: str) -> None:
    """Warn at the user's call into mlenv."""
    _, stacklevel = _nearest_user_frame()
    warnings.warn(f"mlenv: {mask(message)}", stacklevel=stacklevel)


# Recognising torch's errors, which differ only in their words

_BROKEN_CONNECTION = (
    "connection (closed|reset|was likely closed)|broken pipe|remote process exited"
    "|ncclRemoteError|failed to recv|socket closed"
)
_TIMEOUT = "timed out waiting|operation timed out|application timeout"


def is_broken_connection(error: BaseException) -> bool:
    """Tell whether `error` only says that another rank has gone, so that the cause lies there."""
    if isinstance(error, RendezvousError):
        return error.is_consequence
    if not isinstance(error, RuntimeError):
        return False
    is_torchs = type(error).__module__.startswith(("builtins", "torch"))
    return is_torchs and _says(error, _BROKEN_CONNECTION)


def is_failed_collective(error: BaseException) -> bool:
    """Tell whether a collective has lost a peer or timed out. A framework may have wrapped that."""
    wrapped = error.__cause__ or error.__context__
    return _is_lost_peer_or_timeout(error) or _is_lost_peer_or_timeout(wrapped)


def _is_lost_peer_or_timeout(error: BaseException | None) -> bool:
    if not isinstance(error, RuntimeError):
        return False
    return is_broken_connection(error) or _says(error, _TIMEOUT)


def _says(error: BaseException, pattern: str) -> bool:
    """Search an error's text. The pattern is compiled only now, to keep `import mlenv` quick."""
    return re.search(pattern, str(error), re.IGNORECASE) is not None

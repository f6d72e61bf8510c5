"""Tells an error that only follows from another rank's fault. Only this reads torch's words.

Gloo raises a plain `RuntimeError` for a closed connection, as torch does for a user's mistake.
"""

import re

from mlenv.errors import RendezvousError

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

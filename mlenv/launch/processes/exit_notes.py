"""What a rank leaves in the job's folder as it ends, and the failure that the supervisor reads.

An exit status does not tell what a rank has raised, nor which of several ranks failed first: the
one at fault may take longest to exit.
"""

from __future__ import annotations

import contextlib
import dataclasses
import json
import math
import signal
import time
import traceback

from mlenv.core.secrets import mask
from mlenv.errors import (
    STALL_STATUS,
    AlreadySetError,
    ConfigError,
    MlenvError,
    NotSetError,
    is_broken_connection,
    short_path,
)
from mlenv.job import frames, whereabouts
from mlenv.job.calls import is_timeout
from mlenv.job.stop_requests import START, requests
from mlenv.launch.processes.failure import Failure, Reason
from mlenv.launch.processes.folder import (
    FAILURE,
    NEVER_STOPPED,
    RESULT,
    SCRIPT_ENDED,
    STOP_REASON,
    WHERE,
    Folder,
)
from mlenv.launch.processes.local_job import ERROR_FILE, LocalJob
from mlenv.launch.processes.uncaught import exit_status, without_our_frames

# In the rank


def note_failure(folder: Folder, index: int, error: BaseException, *, is_function: bool) -> None:
    """Leave a note of the rank's first error, with the time.

    Work that closes its connections on the way out calls this before, to be seen as the cause.
    """
    if folder.has(FAILURE, index):
        return
    reason = _reason_for(error, is_function)
    failure = Failure(reason, time.time(), exit_status(error), index)
    if not is_function and _is_from_a_wait(error):
        failure = dataclasses.replace(failure, reason=Reason.CONSEQUENCE, has_waited=True)
    is_plain_exit = isinstance(error, SystemExit) and isinstance(error.code, int)
    if not is_plain_exit:
        lines = traceback.format_exception(without_our_frames(error))
        failure = dataclasses.replace(
            failure,
            summary=mask(_summary(error)),
            place=_place(error),
            traceback=mask("".join(lines)),
        )
    if is_function:
        import cloudpickle  # of which a script may have a copy of its own

        with contextlib.suppress(Exception):  # not every exception can be pickled
            failure = dataclasses.replace(failure, exception=cloudpickle.dumps(error))
    with contextlib.suppress(OSError):  # the status tells without it
        folder.put(FAILURE, index, failure)


def _reason_for(error: BaseException, is_function: bool) -> Reason:
    if is_broken_connection(error):
        return Reason.CONSEQUENCE
    if not is_function and _is_incurable(error):  # nobody restarts a function
        return Reason.INCURABLE
    return Reason.FAILURE


def _is_from_a_wait(error: BaseException) -> bool:
    """Tell whether a wait for other ranks has timed out. A framework may have wrapped that."""
    return any(map(is_timeout, (error, error.__cause__ or error.__context__)))


def _place(error: BaseException) -> str:
    if isinstance(error, SyntaxError) and error.filename:
        return f"{short_path(error.filename)}:{error.lineno}"
    line = frames.users_line(frames.of_error(error))
    return "" if line == frames.UNKNOWN_LINE else line


def _is_incurable(error: BaseException) -> bool:
    """Tell whether a restart would only lead to the same error."""
    if isinstance(error, MlenvError) and error.check == "agreement":
        return True
    if not isinstance(error, ConfigError | NotSetError | AlreadySetError):
        return False
    may_pass = isinstance(error.__context__, OSError)  # as when `.env` cannot be read just now
    return error.check == "settings" and not may_pass


def _summary(error: BaseException) -> str:
    """Return the error's type and message. A syntax error's text begins with indented source."""
    lines = traceback.format_exception_only(error)
    return next(line for line in lines if not line.startswith(" "))


def note_whether_stopped(folder: Folder, index: int) -> None:
    """Leave a note of what `should_stop()` has answered, if the script has ever asked."""
    if requests.reason is not None:
        with contextlib.suppress(OSError):
            folder.put(STOP_REASON, index, requests.reason)
    elif requests.steps.position != START:
        folder.mark(NEVER_STOPPED, index)


# In the supervisor


def noted_failure(folder: Folder, index: int) -> Failure | None:
    """Return the failure that a rank has noted. The rank may still be on its way out."""
    with contextlib.suppress(OSError):  # there is none, or someone has cleaned TMPDIR
        failure = folder.get(FAILURE, index)
        if isinstance(failure, Failure):
            return failure
    return None


def noted_stop_reason(folder: Folder, count: int) -> str:
    """Return why `should_stop()` has told any of `count` ranks to stop; nothing if it has not."""
    for index in range(count):
        with contextlib.suppress(OSError):
            return str(folder.get(STOP_REASON, index))
    return ""


def failure_of(
    job: LocalJob, folder: Folder, index: int, status: int, when: float
) -> Failure | None:
    """Return the failure of a rank that has exited with `status`, or None if it has ended well."""
    unexplained = Failure(Reason.FAILURE, when, status, index)
    noted = noted_failure(folder, index)
    if status == STALL_STATUS:
        stall = _read_stall(job.ranks[index].environ.get(ERROR_FILE, ""), unexplained)
        if stall is not None:
            # A rank that had failed and was stuck in its exit is ended at the limit too.
            has_failed_before = noted and noted.status != status and not noted.is_consequence
            return noted if has_failed_before else stall
    if job.is_function:
        has_returned = status == 0 and folder.has(RESULT, index)
        if noted is None and not has_returned:
            return unexplained
        return noted
    if status == 0:
        return None
    if noted is None:
        if status < 0:
            return _killed(folder, unexplained)
        return dataclasses.replace(unexplained, time=folder.time_of(SCRIPT_ENDED, index) or when)
    if status > 0:
        # `sys.excepthook` and exit handlers run after the note, and have the last word.
        return dataclasses.replace(noted, status=status)
    return noted


def _killed(folder: Folder, failure: Failure) -> Failure:
    """Add where a signal has killed a rank. NCCL's timeout ends one that waits by SIGABRT."""
    from mlenv.launch.processes import stacks  # which a rank has no need to load

    stack = stacks.crash_in(folder.stack(failure.index))
    note = whereabouts.read(folder.file(WHERE, failure.index))
    has_waited = note is not None and note.is_or_was_just_waiting
    has_timed_out = has_waited and failure.killed_by == signal.SIGABRT
    return dataclasses.replace(
        failure,
        reason=Reason.CONSEQUENCE if has_timed_out else failure.reason,
        place=stacks.place_in(stack),
        traceback=stack,
        has_waited=has_waited,
    )


def _read_stall(error_file: str, failure: Failure) -> Failure | None:
    """Add what the watch has written for a rank that left at a limit. A script may write there."""
    try:
        with open(error_file, encoding="utf-8") as file:
            record = json.load(file)["message"]
        text = str(record["message"])
    except (OSError, ValueError, LookupError, TypeError):
        return None
    if not text:
        return None
    details = record.get("extraInfo")
    if not isinstance(details, dict):
        details = {}
    return dataclasses.replace(
        failure,
        reason=Reason.STALL,
        text=text,
        ranks_at_fault=_as_ranks(details.get("ranks_at_fault")),
        stalled_seconds=_as_seconds(details.get("stalled_seconds")),
    )


def _as_ranks(item: object) -> tuple[int, ...]:
    if isinstance(item, list) and all(type(rank) is int for rank in item):
        return tuple(item)
    return ()


def _as_seconds(item: object) -> float:
    if isinstance(item, int | float) and 0 <= item < math.inf:
        return item
    return 0.0

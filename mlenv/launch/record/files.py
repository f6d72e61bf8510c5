"""Appending to the files of `--log-dir`, so that they hold whole lines whatever happens."""

from __future__ import annotations

import contextlib
import errno
import json
import os
import time
from collections.abc import Mapping

from mlenv.launch.attempts import Attempt
from mlenv.launch.processes.console import Console
from mlenv.launch.rank_output import LogDirectory

_LONGEST_TEXT = 2000  # an exception's message may hold a whole tensor
_LONGEST_LINE = 2**20  # bytes, which is room for the hosts of any job


class EventFile:
    """`events.jsonl`, which has a JSON object on each line."""

    def __init__(self, directory: LogDirectory, console: Console) -> None:
        self._path = os.path.join(directory.path, "events.jsonl")
        self._console = console
        self._has_failed = False

    def write(self, event: str, attempt: int, facts: Mapping[str, object]) -> None:
        """Append an event, with those facts that are not None. The job goes on if that fails."""
        entry: dict[str, object] = {
            "time": round(time.time(), 3),
            "event": event,
            "attempt": attempt,
        }
        for key, fact in facts.items():
            if fact is not None:
                entry[key] = fact[:_LONGEST_TEXT] if isinstance(fact, str) else fact
        try:
            append_line(self._path, json.dumps(entry))  # in ASCII, so no text can break the line
        except OSError as error:
            if not self._has_failed:
                self._console.say(
                    f"cannot write to {self._path}: {error.strerror}. The job goes on, but its "
                    "record is incomplete. Free some space, or name another --log-dir."
                )
            self._has_failed = True
            self._console.status = 1

    def has_gone_past(self, attempt: Attempt) -> bool:
        """Tell whether the last event is this job's end, or is of a later attempt."""
        try:
            last = json.loads(_last_line(self._path))
            is_later = last["event"] == "job_ended" or last["attempt"] > attempt.number
            return bool(is_later and last["time"] > attempt.job_began)
        except (OSError, ValueError, LookupError, TypeError):
            return False


def _last_line(path: str) -> bytes:
    with open(path, "rb") as file:
        size = os.fstat(file.fileno()).st_size
        file.seek(max(0, size - _LONGEST_LINE))
        return file.read(_LONGEST_LINE).rstrip().rpartition(b"\n")[2]


def append_line(path: str, text: str) -> None:
    """Append `text` as a line of its own, or raise `OSError` and leave the file as it was.

    It takes a single unbuffered write, so a launcher that is killed leaves all of it or none.
    """
    line = f"{text}\n".encode(errors="replace")
    with open(path, "a+b", buffering=0) as file:
        size = os.fstat(file.fileno()).st_size
        if size > 0:
            file.seek(size - 1)
            if file.read(1) != b"\n":
                line = b"\n" + line
        if file.write(line) < len(line):
            with contextlib.suppress(OSError):
                file.truncate(size)
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

"""Connects each rank's stdout and stderr to the supervisor's, and to its log file."""

from __future__ import annotations

import functools
import threading

from mlenv.core.threads import start_thread
from mlenv.launch.processes import starting
from mlenv.launch.processes.local_job import LocalJob
from mlenv.launch.processes.output import LogFiles, Relay, Screen, open_channel

_TIME_FOR_NOTICES = 10.0


class JobOutput:
    """All that one job's ranks print, and what the supervisor says between their lines."""

    def __init__(self, job: LocalJob) -> None:
        self._job = job
        self._stdout = Screen(1)
        self._stderr = self._stdout if job.one_destination else Screen(2)
        self._logs = LogFiles(self._stderr)
        self._relays: dict[int, list[Relay]] = {}  # by index
        self._notices: list[threading.Thread] = []

    @property
    def is_incomplete(self) -> bool:
        """Tell whether a log file could not be written."""
        return self._logs.has_lost_output

    def open(self, index: int, *, may_prompt: bool) -> tuple[int, int]:
        """Return a new rank's stdout and stderr. They are one where that keeps their order."""
        out_prefix, error_prefix = self._job.ranks[index].prefixes
        out_terminal, error_terminal = self._job.terminals
        relays = self._relays.setdefault(index, [])

        source, stdout = open_channel(out_terminal)
        starting.close_in_forks(source)
        relays.append(Relay(source, self._stdout, out_prefix, may_prompt=may_prompt))
        if self._job.one_destination and out_prefix == error_prefix:
            return stdout, stdout

        source, stderr = open_channel(error_terminal)
        starting.close_in_forks(source)
        relays.append(Relay(source, self._stderr, error_prefix, may_prompt=may_prompt))
        return stdout, stderr

    def start(self) -> None:
        """Start the threads that carry the output."""
        for index, relays in self._relays.items():
            path = self._job.ranks[index].log
            log = self._logs.open(path) if path else None
            for relay in relays:
                relay.start(log)

    def say(self, text: str) -> None:
        """Print a line of `mlenv run`. A thread does that, since nobody may be reading."""
        if not self._job.is_function:
            write = functools.partial(self._stderr.say, text)
            self._notices.append(start_thread("notice", write, "a message is lost"))

    def finish(self) -> None:
        """Wait until all that the ranks have printed has gone out."""
        for relays in self._relays.values():
            for relay in relays:
                relay.catch_up()
        for notice in self._notices:
            notice.join(_TIME_FOR_NOTICES)
        self._logs.flush()

    def wait_for_end(self) -> None:
        """Wait until the ranks' children have closed these streams too."""
        for relays in self._relays.values():
            for relay in relays:
                relay.wait_for_end()

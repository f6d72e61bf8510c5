"""The ranks' reports of a marked test, and which rank's become the test's."""

from __future__ import annotations

import enum
from json import dumps, loads  # by name, since a test may patch the module
from pathlib import Path
from typing import IO, Any, NamedTuple

import pytest

from mlenv.testing import pytest_private


class Verdict(enum.IntEnum):
    """What a report means for the whole test. The earliest of the lowest speaks for all ranks."""

    FINAL = enum.auto()  # a failure, or a skip that leaves ranks waiting; later ones follow from it
    BROKEN_CONNECTION = enum.auto()  # which another rank's end explains
    SKIPPED = enum.auto()  # or xfailed
    STRICT_XPASS = enum.auto()  # a failure only if no rank has failed as expected
    PASSED = enum.auto()


class Entry(NamedTuple):
    """A line of the file to which all ranks append, and which so has the order of events."""

    rank: int
    verdict: Verdict
    data: dict[str, Any]  # the report, as pytest serialises it

    @classmethod
    def of(
        cls, rank: int, verdict: Verdict, report: pytest.TestReport, config: pytest.Config
    ) -> Entry:
        data = config.hook.pytest_report_to_serializable(config=config, report=report)
        return cls(rank, verdict, data)

    def write(self, file: IO[bytes]) -> None:
        file.write(dumps(self, default=str).encode() + b"\n")

    def report(self, item: pytest.Item) -> pytest.TestReport:
        """Return the report as one of `item`, which is this process's copy of the test."""
        data = self.data | {"nodeid": item.nodeid, "sections": self._sections()}
        data["user_properties"] = list(map(tuple, data["user_properties"]))
        if isinstance(data["longrepr"], list):  # a skip's
            data["longrepr"] = tuple(data["longrepr"])
        config = item.config
        report = config.hook.pytest_report_from_serializable(config=config, data=data)
        assert isinstance(report, pytest.TestReport)
        if report.failed:
            pytest_private.name_rank(report, self.rank)
        return report

    def _sections(self) -> list[tuple[str, str]]:
        """Leave out this rank's output, since that of all ranks is added later."""
        captured = ("Captured stdout", "Captured stderr", "Captured log")
        sections = self.data["sections"]
        return [(title, text) for title, text in sections if not title.startswith(captured)]


def read_entries(path: Path) -> list[Entry]:
    whole_lines = path.read_bytes().split(b"\n")[:-1]  # a rank may be killed while it writes
    return [Entry(rank, Verdict(verdict), data) for rank, verdict, data in map(loads, whole_lines)]


def deciding_entry(entries: list[Entry]) -> Entry | None:
    """Return the first failure. Where no rank has failed, a lower rank goes before a higher."""
    failures = [entry for entry in entries if entry.verdict < Verdict.SKIPPED]
    if failures:
        return min(failures, key=lambda entry: entry.verdict)
    return min(entries, key=lambda entry: (entry.verdict, entry.rank), default=None)

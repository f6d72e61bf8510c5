"""The coverage of a test's ranks: each measures into a file, which the test's process merges."""

from __future__ import annotations

import contextlib
import os
import sys
import warnings
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

_COVERAGE_OPTIONS = ("branch", "source", "source_pkgs", "include", "omit")


def _current_coverage() -> Any:
    """Return the `Coverage` that is measuring this process, or None."""
    coverage = sys.modules.get("coverage")
    return coverage.Coverage.current() if coverage else None


@dataclass(frozen=True)
class Measurement:
    """Adds the lines that ranks run to the coverage that the test's process is measuring."""

    directory: str  # for the ranks' files
    options: dict[str, Any]
    relative_files: bool

    @classmethod
    def of_this_process(cls, directory: str) -> Measurement | None:
        """Return one with this process's options; None if it measures nothing."""
        current = _current_coverage()
        if not current:
            return None
        options = {name: current.get_option(f"run:{name}") or None for name in _COVERAGE_OPTIONS}
        return cls(directory, options, current.get_option("run:relative_files"))

    @contextlib.contextmanager
    def running(self) -> Iterator[None]:
        """Measure a rank's part of the test."""
        import coverage

        data_file = Path(self.directory, str(os.getpid()))
        measuring = coverage.Coverage(str(data_file), config_file=False, **self.options)
        measuring.set_option("run:relative_files", self.relative_files)
        measuring.set_option(
            "run:disable_warnings",
            ["module-not-imported", "module-not-measured", "no-data-collected", "include-ignored"],
        )
        measuring.start()
        try:
            yield
        finally:
            measuring.stop()
            measuring.save()
            data_file.with_suffix(".saved").touch()  # a rank can be ended while it saves

    def merge(self) -> None:
        """Add what the ranks have saved to this process's data."""
        import coverage

        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # of modules that later tests will import
            ours = _current_coverage().get_data()
        for marker in Path(self.directory).glob("*.saved"):
            theirs = coverage.CoverageData(str(marker.with_suffix("")))
            theirs.read()
            # Not `update()`: it leaves the file's hash as it was, and coverage then drops
            # one xdist worker's file as a duplicate of another's.
            files = theirs.measured_files()
            if theirs.has_arcs():
                ours.add_arcs({file: theirs.arcs(file) for file in files})
            elif files:
                ours.add_lines({file: theirs.lines(file) for file in files})

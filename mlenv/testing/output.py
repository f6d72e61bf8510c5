"""Captures what a marked test's ranks print and log, in files that pytest's process can read.

Pytest's own capture would be lost with a rank that hangs or crashes.
"""

from __future__ import annotations

import contextlib
import logging
import os
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

_DESCRIPTORS = {"stdout": 1, "stderr": 2}

Sections = list[tuple[str, str]]  # of a report: titles and texts


@dataclass(frozen=True)
class Output:
    """The files of one test, which are named `KIND.RANK`."""

    directory: Path
    is_captured: bool  # under `-s`, the streams go to the terminal
    log_from_all_ranks: bool

    def sections(self, world_size: int) -> Sections:
        """Return all that the ranks have left."""
        sections = []
        for rank in range(world_size):
            for kind in (*_DESCRIPTORS, "log"):
                file = self.file(kind, rank)
                if file.exists() and (data := file.read_bytes()):
                    title = f"Captured {kind} of rank {rank}"
                    sections.append((title, data.decode(errors="replace")))
        return sections

    def file(self, kind: str, rank: int) -> Path:
        return self.directory / f"{kind}.{rank}"


class Capture:
    """Sends a rank's output to its files until `cleanup` is closed."""

    def __init__(self, output: Output, rank: int, cleanup: contextlib.ExitStack) -> None:
        self._readers = {}
        if output.is_captured:
            for kind, descriptor in _DESCRIPTORS.items():
                file = output.file(kind, rank)
                cleanup.enter_context(redirected(descriptor, file))
                getattr(sys, kind).reconfigure(errors="replace")  # as under pytest's capture
                self._readers[kind] = cleanup.enter_context(file.open("rb"))
        if output.log_from_all_ranks or rank == 0:
            cleanup.enter_context(_logging_to(output.file("log", rank)))

    def take_new(self) -> dict[str, str]:
        """Return what each stream has got since the last call."""
        return {kind: file.read().decode(errors="replace") for kind, file in self._readers.items()}


@contextlib.contextmanager
def redirected(descriptor: int, path: Path | str) -> Iterator[None]:
    """Append to a file what goes to `descriptor`. A rank's streams have no buffer to flush."""
    original = os.dup(descriptor)
    with open(path, "ab") as file:
        os.dup2(file.fileno(), descriptor)
    try:
        yield
    finally:
        os.dup2(original, descriptor)
        os.close(original)


@contextlib.contextmanager
def _logging_to(path: Path) -> Iterator[None]:
    """Write the records that the test's own levels let through. Those levels stay as they are."""
    handler = logging.FileHandler(path, encoding="utf-8", errors="replace")
    handler.setFormatter(logging.Formatter("%(asctime)s %(levelname)s %(name)s: %(message)s"))
    logging.root.addHandler(handler)
    try:
        yield
    finally:
        logging.root.removeHandler(handler)
        handler.close()

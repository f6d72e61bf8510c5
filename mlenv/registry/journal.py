"""The record of what mlenv has written to `os.environ`.

It serves to undo the writes, and to tell them from the variables that the process has inherited.
The program may change `os.environ` at any time, so a write *holds* only while the variable still
has its text. One that no longer holds is not ours to undo.
"""

from __future__ import annotations

import enum
from collections.abc import Collection, Mapping
from typing import NamedTuple

Texts = Mapping[str, tuple[str, str]]  # by variable: the text to write, and its source


class Writer(enum.Enum):
    """Who has written a variable, which decides how long the write lasts."""

    SETTER = enum.auto()  # until `reset()`
    LOAD_DOTENV = enum.auto()  # until `reset()`
    INIT = enum.auto()  # until `shutdown()`; such a write is called an export


class Write:
    """One write to one variable."""

    def __init__(
        self,
        text: str,
        source: str,
        writer: Writer,
        previous: str | None = None,
        covered: Write | None = None,
    ) -> None:
        self.text = text
        self.source = source
        self.writer = writer
        self.previous = previous  # the text that undoing it restores; None to unset the variable
        self.covered = covered  # for an export: an earlier write, which outlasts it


class Journal(NamedTuple):
    """The latest write to each variable. It is immutable: a method returns a new one."""

    writes: Mapping[str, Write] = {}

    def held(self, environ: Mapping[str, str], writer: Writer | None = None) -> dict[str, Write]:
        """Return the writes that nobody has changed or deleted since: all, or one writer's."""
        return {
            variable: write
            for variable, write in self.writes.items()
            if environ.get(variable) == write.text and writer in (None, write.writer)
        }

    def undoing(
        self, environ: Mapping[str, str], writer: Writer | None = None
    ) -> dict[str, str | None]:
        """Return the changes to `environ` that undo those writes."""
        return {variable: write.previous for variable, write in self.held(environ, writer).items()}

    def with_writes(self, texts: Texts, writer: Writer, environ: Mapping[str, str]) -> Journal:
        """Add the writes of `texts`, which are about to be made to `environ`."""
        writes = dict(self.writes)
        for variable, (text, source) in texts.items():
            earlier = writes.get(variable)
            previous = environ.get(variable)
            covered = None
            if earlier is not None and writer is Writer.INIT:
                covered = earlier.covered if earlier.writer is Writer.INIT else earlier
            if earlier is not None and earlier is not covered and earlier.text == previous:
                previous = earlier.previous  # this write takes its place, and undoes both
            writes[variable] = Write(text, source, writer, previous, covered)
        return Journal(writes)

    def without_exports(self) -> Journal:
        """Return the journal as it was before `init()`."""
        writes = {}
        for variable, write in self.writes.items():
            if write.writer is not Writer.INIT:
                writes[variable] = write
            elif write.covered is not None:
                writes[variable] = write.covered
        return Journal(writes)

    def reverted(self, variables: Collection[str], earlier: Journal) -> Journal:
        """Return this journal, with the entries that `earlier` has for `variables`."""
        kept = {name: write for name, write in self.writes.items() if name not in variables}
        restored = {name: write for name, write in earlier.writes.items() if name in variables}
        return Journal(kept | restored)

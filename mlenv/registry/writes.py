"""The record of what this process has written to `os.environ` through mlenv.

It serves the guard against a second assignment, `reset()`, and the values' sources. The program may
change `os.environ` at any time, so a write *holds* only while the variable still has its text. One
that no longer holds is not ours to undo.
"""

from __future__ import annotations

from collections.abc import Mapping
from typing import TYPE_CHECKING, Final

if TYPE_CHECKING:
    from mlenv.registry.dotenv_syntax import Entry


class Write:
    """One write to one variable.

    Attributes:
        text: what is written.
        source: where that comes from, such as a setter's line.
        entry: the line of `.env`, if the text is the file's. Otherwise it is an *assignment*.
        before: all of `os.environ` just before it, once it has been made.
    """

    def __init__(
        self,
        text: str,
        source: str,
        entry: Entry | None = None,
        before: Mapping[str, str] | None = None,
    ) -> None:
        self.text: Final = text
        self.source: Final = source
        self.entry: Final = entry
        self.before: Final = before or {}


Writes = Mapping[str, Write]  # by variable


def held(writes: Writes, environ: Mapping[str, str]) -> dict[str, Write]:
    """Return the writes that nobody has changed or deleted since."""
    return {name: write for name, write in writes.items() if environ.get(name) == write.text}


def undoing(writes: Writes, environ: Mapping[str, str]) -> dict[str, str | None]:
    """Return the changes to `environ` that undo those writes. None unsets a variable."""
    return {name: write.before.get(name) for name, write in held(writes, environ).items()}


def with_new(writes: Writes, new: Writes, environ: Mapping[str, str]) -> dict[str, Write]:
    """Return `writes` with those that are about to be made to `environ`."""
    result = dict(writes)
    earlier = held(writes, environ)
    for name, write in new.items():
        before = earlier[name].before if name in earlier else environ  # so that it undoes both
        result[name] = Write(write.text, write.source, write.entry, before)
    return result

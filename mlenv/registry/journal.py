"""The record of what mlenv has written to `os.environ`."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Final

Texts = Mapping[str, tuple[str, str]]  # by variable: the text to write, and its source


class Write:
    """A variable that mlenv wrote."""

    def __init__(self, text: str, previous: str | None, source: str, is_assignment: bool) -> None:
        self.text: Final = text
        self.previous: Final = previous
        self.source: Final = source
        self.is_assignment: Final = is_assignment  # by a setter, not `load_dotenv()` or `init()`


def held(writes: Mapping[str, Write], texts: Mapping[str, str]) -> dict[str, Write]:
    """Return the writes that nobody has changed or deleted since."""
    return {name: write for name, write in writes.items() if texts.get(name) == write.text}

"""The keys of the `.env` files, as they stand for one state of the environment."""

from __future__ import annotations

from typing import Final

from mlenv.core.fields import Field, T
from mlenv.core.values import Value, significant
from mlenv.registry.dotenv_file import Dotenv, File
from mlenv.registry.dotenv_references import Scope, expand
from mlenv.registry.dotenv_syntax import Entry


class Keys:
    """Looks keys up. It expands each file once, and only for a key that the file mentions."""

    def __init__(self, found: Dotenv, scope: Scope) -> None:
        self.found: Final = found
        self._scope = scope
        self._expanded: dict[File, dict[str, Entry]] = {}

    def of_file(self, file: File) -> dict[str, Entry]:
        if file not in self._expanded:
            self._expanded[file] = expand(file.entries(), self._scope, override=file.override)
        return self._expanded[file]

    def entries(self) -> dict[str, Entry]:
        """Return the last entry for each key."""
        files = self.found.files
        return {key: entry for file in files for key, entry in self.of_file(file).items()}

    def entry(self, key: str) -> Entry | None:
        for file in reversed(self.found.files):
            if file.mentions(key) and key in self.of_file(file):
                return self.of_file(file)[key]
        return None

    def read(self, field: Field[T]) -> Value[T] | None:
        """Return the field's value. An empty one means unset, and a faulty one raises when read."""
        entry = self.entry(field.variable)
        if entry and (entry.problem or significant(entry.key, entry.text)):
            return entry.value(field)
        return None

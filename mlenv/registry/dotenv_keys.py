"""The keys of the `.env` files, as they stand for one state of the environment."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING

from mlenv.core.fields import AnyField, Field, T
from mlenv.core.values import Value, significant
from mlenv.registry.dotenv_file import Dotenv, File

if TYPE_CHECKING:
    from mlenv.registry.dotenv_syntax import Entry


class Keys:
    """Looks keys up. It expands each file once, and only for a key that the file mentions.

    Args:
        dotenv: the files.
        environ, ask: what references stand for; see `dotenv_references.Scope`.
    """

    def __init__(
        self,
        dotenv: Dotenv,
        environ: Mapping[str, str],
        ask: Callable[[AnyField, bool], str | None] | None = None,
    ) -> None:
        self._files = dotenv.files
        self._environ = environ
        self._ask = ask
        self._expanded: dict[File, dict[str, Entry]] = {}

    def of_file(self, file: File) -> dict[str, Entry]:
        """Return the file's last entry for each key."""
        if file not in self._expanded:
            from mlenv.registry.dotenv_references import Scope, expand

            named_before: dict[str, Entry] = {}
            for earlier in self._files[: self._files.index(file)]:
                if earlier.is_named:
                    named_before |= self.of_file(earlier)
            scope = Scope(self._environ, self._ask, named_before, file.override)
            self._expanded[file] = expand(file.entries(), scope)
        return self._expanded[file]

    def entries(self) -> dict[str, Entry]:
        """Return the last file's entry for each key."""
        return {key: entry for file in self._files for key, entry in self.of_file(file).items()}

    def entry(self, key: str) -> Entry | None:
        for file in reversed(self._files):
            if file.mentions(key) and (entry := self.of_file(file).get(key)):
                return entry
        return None

    def read(self, field: Field[T]) -> Value[T] | None:
        """Return the field's value. An empty one means unset, and a faulty one raises when read."""
        entry = self.entry(field.variable)
        if entry and (entry.problem or significant(entry.key, entry.text)):
            return entry.value(field)
        return None

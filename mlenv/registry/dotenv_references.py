"""References in the values of a `.env` file. They are python-dotenv's, with three departures.

1. `${RANK}` and its kin are the getters' answers, and `${HOSTNAME}` is this host.
2. `$NAME` expands too, where NAME is set, and outside single quotes.
3. Text that is joined to an unset reference is an error, since `${SCRATCH}/runs` is not `/runs`.
   For the same reason `${NAME:-text}` takes an empty variable for an unset one, as a shell does.
"""

from __future__ import annotations

import re
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

from dotenv.variables import Variable, parse_variables

from mlenv.core import secrets
from mlenv.core.fields import NODE_RANK, STANDARD_VARIABLES, AnyField
from mlenv.errors import ConfigError
from mlenv.registry.dotenv_file import OPT_OUT, SIZE_LIMIT
from mlenv.registry.dotenv_syntax import FORMS, Entry

_FIELDS: Mapping[str, AnyField] = {**STANDARD_VARIABLES, NODE_RANK.variable: NODE_RANK}
_WITHOUT_BRACES = r"\$([A-Za-z]\w*)"
_DIRECTORY_WITHOUT_BRACES = r"\$([A-Z][A-Z\d_]+)/"


class Scope(NamedTuple):
    """What the references of one file stand for, beside its own keys."""

    environ: Mapping[str, str]
    # A getter's answer as text, and None if that is unknown. With `or_default`, also a default that
    # is no guess. Without this function, RANK and its kin are variables like any other.
    ask: Callable[[AnyField, bool], str | None] | None
    other_files: Mapping[str, Entry]
    override: bool  # the file's keys beat the environment


def expand(entries: Sequence[Entry], scope: Scope) -> dict[str, Entry]:
    """Return the last entry for each key, with its references filled in."""
    expanded: dict[str, Entry] = {}
    room = SIZE_LIMIT
    for entry in entries:
        if entry.has_references:
            entry = _Expansion(entry, expanded, scope).result(room)
        elif entry.text is None and entry.doubt and entry.key in expanded:
            entry = expanded[entry.key]._replace(source=entry.source, doubt=entry.doubt)
        if entry.text:
            room -= len(entry.text)
            secrets.remember(entry.key, entry.text)
        expanded[entry.key] = entry
    return expanded


class _Expansion:
    """Expands one entry, from the environment and the entries above it in the file."""

    def __init__(self, entry: Entry, earlier: Mapping[str, Entry], scope: Scope) -> None:
        self._entry = entry  # which gains what is found on the way
        self._text = entry.text or ""
        self._earlier = earlier
        self._scope = scope
        # The getters' answers depend on the file's standard variables, so those cannot ask them.
        self._ask = None if entry.key in STANDARD_VARIABLES else scope.ask
        self._unset = ""  # why a reference has given nothing
        self._too_short_to_mask: list[str] = []

    def result(self, room: int) -> Entry:
        """Return the entry with its references replaced, in at most `room` characters."""
        parts: list[str] = []
        for atom in parse_variables(self._text):
            if isinstance(atom, Variable):
                parts += self._with_braces(atom.name, atom.default)
            else:
                parts += self._without_braces(atom.resolve({}))
        if sum(map(len, parts)) > room:
            excess = "brings the expanded values to over 1 MiB in all"
            raise ConfigError(f"{self._entry.source} {excess}. Shorten them, {OPT_OUT}.")
        text = "".join(parts)
        for name in self._too_short_to_mask:  # if that is a secret, all of this is masked with it
            secrets.remember(name, text)
        if self._unset and text:
            self._note(error=self._unset)
        elif self._unset and self._entry.key not in STANDARD_VARIABLES:
            self._note(doubt=self._unset)  # whereas `RANK=${TASK}` leaves the rank unset
        return self._entry if self._entry.error else self._entry._replace(text=text)

    def _note(self, *, error: str = "", doubt: str = "") -> None:
        entry = self._entry
        self._entry = entry._replace(error=entry.error or error, doubt=entry.doubt or doubt)

    def _with_braces(self, name: str, default: str | None) -> list[str]:
        """Return the pieces for `${name}`, or for `${name:-default}`."""
        text = self._look_up(name, or_default=default is None)
        if default is not None and not text:
            return self._without_braces(default)
        is_own_list = name == self._entry.key and f"${{{name}}}" in re.split("[:;, ]", self._text)
        if text is None and not is_own_list:  # as in PATH=/bin:${PATH}
            self._note_unset(name)
        return [text or ""]

    def _without_braces(self, text: str) -> list[str]:
        """Return the pieces for text that python-dotenv takes as it is."""
        if self._entry.is_single_quoted:
            return [text]
        directory = re.match(_DIRECTORY_WITHOUT_BRACES, self._text)
        pieces = re.split(_WITHOUT_BRACES, text)  # of which every second one is a name
        for place in range(1, len(pieces), 2):
            name = pieces[place]
            found = self._look_up(name, or_default=True)
            if found is None and (name in _FIELDS or (directory and name == directory[1])):
                self._note_unset(name)  # other text may be a password, but this is a reference
            pieces[place] = f"${name}" if found is None else found
        return pieces

    def _note_unset(self, name: str) -> None:
        if not re.fullmatch(r"\w+", name):
            self._unset = f"has a reference that only a shell expands. {FORMS}"
            return
        self._entry = self._entry._replace(is_incomplete=True)
        if name in _FIELDS and self._ask:
            self._note(error=f"refers to ${{{name}}}, which is not known yet. Call init() first")
            return
        shown = name if name.isupper() else "NAME"  # it may be a part of a password
        self._unset = (
            f"refers to ${{{shown}}}, which is not set. Set it, or write ${{{shown}:-text}} with "
            "the text to use without it, which may be empty"
        )

    def _look_up(self, name: str, *, or_default: bool) -> str | None:
        """Return a getter's answer, a variable or an earlier key; None if `name` is unset."""
        if name in _FIELDS and self._ask:
            self._entry = self._entry._replace(is_per_rank=True)
            try:
                return self._ask(_FIELDS[name], or_default)
            except ConfigError as error:
                self._note(error=f"refers to ${{{name}}}, but {error}".removesuffix("."))
                return ""
        if name == "HOSTNAME" and name not in self._earlier:
            import socket

            return socket.gethostname()  # srun passes on the variable of the submitting host
        text = self._variable_or_key(name)
        if text and len(text) < secrets.SHORTEST:
            self._too_short_to_mask.append(name)
        return text

    def _variable_or_key(self, name: str) -> str | None:
        environ = self._scope.environ
        other = self._earlier.get(name) or self._scope.other_files.get(name)
        if other and other.is_per_rank:  # even if the variable wins, which may be our export of it
            self._entry = self._entry._replace(is_per_rank=True)
        file_wins = self._scope.override and name in self._earlier
        if other is None or (name in environ and not file_wins):
            return environ.get(name)
        advice = f"refers to the key at {other.source}. Correct that line first"
        self._note(error=other.error and advice, doubt=other.doubt and advice)
        if other.is_incomplete:
            self._entry = self._entry._replace(is_incomplete=True)
            self._unset = advice
        return other.text

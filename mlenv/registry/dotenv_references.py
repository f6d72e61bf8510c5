"""`${NAME}` in the values of a `.env` file.

python-dotenv finds the references, and takes the rest as text. Left alone, it would put nothing in
place of an unset name, and keep `$NAME` as it stands. Such an entry gets a problem instead.
"""

from __future__ import annotations

import re
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

from mlenv.core.fields import NODE_RANK, STANDARD_VARIABLES, AnyField
from mlenv.errors import ConfigError
from mlenv.registry.dotenv_syntax import OPT_OUT, SIZE_LIMIT, Entry

_FIELDS: Mapping[str, AnyField] = {**STANDARD_VARIABLES, NODE_RANK.variable: NODE_RANK}
_HOSTNAME = "HOSTNAME"

# This also keeps out the text on which python-dotenv before 1.2.5 takes quadratic time.
_NESTED = r"\$\{(?:(?!\$\{)[^}])*\$\{"
# Other text after a colon stays, as in Hydra's `${now:%H}`.
_SHELL_OPERATOR = r"\$\{\w+:[?=+\d]"
_COMMAND = r"\$\((?:\(|[a-z]{2,}[ )])"
_WITHOUT_BRACES = r"\$([A-Za-z]\w*)"
_DIRECTORY_WITHOUT_BRACES = r"\$([A-Z][A-Z\d_]+)/"
_FORMS = "Only ${NAME} and ${NAME:-text} are expanded"


class Scope(NamedTuple):
    """What the references stand for."""

    environ: Mapping[str, str]
    # A getter's answer as text, and None if that is unknown. With `or_default`, also a default that
    # is no guess. Without this function, RANK and its kin are variables like any other.
    ask: Callable[[AnyField, bool], str | None] | None = None


class _Untrusted(Exception):
    """Holds an entry's problem."""


def expand(entries: Sequence[Entry], scope: Scope, *, override: bool) -> dict[str, Entry]:
    """Return the last entry for each key. With `override`, the file's keys beat the environment."""
    expanded: dict[str, Entry] = {}
    room = SIZE_LIMIT
    for entry in entries:
        if "$" in entry.text and not entry.problem:
            entry = _Expansion(entry, expanded, scope, override).result(room)
        room -= len(entry.text)
        expanded[entry.key] = entry
    return expanded


class _Expansion:
    """Expands one entry, from the environment and the entries above it in the file."""

    def __init__(
        self, entry: Entry, earlier: Mapping[str, Entry], scope: Scope, override: bool
    ) -> None:
        self._entry = entry
        self._earlier = earlier
        self._environ = scope.environ
        self._override = override
        # The getters' answers depend on the file's standard variables, so those cannot ask them.
        self._ask = None if entry.key in STANDARD_VARIABLES else scope.ask
        self._is_per_rank = False

    def result(self, room: int) -> Entry:
        """Return the entry with its references replaced, in at most `room` characters."""
        key = self._entry.key
        source = self._entry.source
        try:
            parts = self._parts()
        except _Untrusted as problem:
            return Entry(
                key, self._entry.text, source, problem=str(problem), is_per_rank=self._is_per_rank
            )
        if sum(map(len, parts)) > room:
            excess = "brings the expanded values to over 1 MiB in all"
            raise ConfigError(f"{source} {excess}. Shorten them, {OPT_OUT}.")
        return Entry(key, "".join(parts), source, is_per_rank=self._is_per_rank)

    def _parts(self) -> list[str]:
        """Return the pieces of the expanded text, so that its length is known before it is made."""
        from dotenv.variables import Variable, parse_variables

        text = self._entry.text
        if re.search(_NESTED, text):
            raise _Untrusted(
                f"has a reference inside another. {_FORMS}; give each a key of its own"
            )
        parts = []
        for atom in parse_variables(text):
            if isinstance(atom, Variable):
                parts.append(self._resolve(atom.name, atom.default))
            else:
                parts.append(self._check_literal(atom.resolve({})))
        return parts

    def _resolve(self, name: str, default: str | None) -> str:
        """Return the text for `${name}`, or for `${name:-default}`."""
        text = self._look_up(name, or_default=default is None)
        if default is not None:
            return text or self._check_literal(default)  # as in a shell, also for an empty one
        if text is not None:
            return text
        if not re.fullmatch(r"\w+", name):
            raise _Untrusted(f"has a reference that only a shell expands. {_FORMS}")
        if self._may_be_unset(name):
            return ""
        if not name.isupper():
            name = "NAME"  # it may be a part of a password
        if name in _FIELDS and self._ask:
            raise _Untrusted(f"refers to ${{{name}}}, which is not known yet. Read it after init()")
        raise _Untrusted(
            f"refers to ${{{name}}}, which is not set. Set it, or write ${{{name}:-text}} with the "
            "text to use without it, which may be empty"
        )

    def _may_be_unset(self, name: str) -> bool:
        """Tell whether nothing is the right text, as in `RANK=${TASK}` and `PATH=/bin:${PATH}`."""
        key = self._entry.key
        text = self._entry.text
        reference = f"${{{name}}}"
        if key in STANDARD_VARIABLES and text == reference:
            return True
        return name == key and reference in re.split(r"[:;, ]", text)

    def _look_up(self, name: str, *, or_default: bool) -> str | None:
        """Return a getter's answer, a variable or an earlier key; None if `name` is unset."""
        if name in _FIELDS and self._ask:
            self._is_per_rank = True
            try:
                return self._ask(_FIELDS[name], or_default)
            except ConfigError as error:
                raise _Untrusted(f"refers to ${{{name}}}, but {error}".removesuffix(".")) from None
        entry = self._earlier.get(name)
        if entry is None and name == _HOSTNAME:
            import socket

            return socket.gethostname()  # srun passes on the variable of the submitting host
        if entry is None:
            return self._environ.get(name)
        if entry.is_per_rank:  # even if the variable wins, which may be our own export of it
            self._is_per_rank = True
        if name in self._environ and not self._override:
            return self._environ[name]
        if entry.problem:
            raise _Untrusted(f"refers to the key at {entry.source}. Correct that line first")
        return entry.text

    def _check_literal(self, text: str) -> str:
        """Return `text`, unless a shell would have expanded a part of it."""
        if self._entry.is_single_quoted:
            return text
        to_keep = "To keep the text as it is, put it in single quotes"
        if re.search(_SHELL_OPERATOR, text) or re.search(_COMMAND, text):
            raise _Untrusted(f"has a form that only a shell expands. {_FORMS}. {to_keep}")
        names = [name for name in re.findall(_WITHOUT_BRACES, text) if self._is_variable(name)]
        if directory := re.match(_DIRECTORY_WITHOUT_BRACES, text):
            names.append(directory[1])
        if names:
            raise _Untrusted(f"has ${names[0]} without braces. Write ${{{names[0]}}}. {to_keep}")
        return text

    def _is_variable(self, name: str) -> bool:
        return name in self._environ or name in self._earlier or name in (*_FIELDS, _HOSTNAME)

"""Values that know where they came from, and the environments that they are read from.

All of these are frozen. None shows its text in a `repr`, since that may be a secret.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from typing import Any, Final, Generic

from mlenv.core.fields import LOCAL_RANK, AnyField, Field, T
from mlenv.core.secrets import HIDDEN, mask
from mlenv.errors import ConfigError

_LONGEST_SHOWN = 200


def censored(text: str) -> str:
    """Hide the secrets in a variable's text, and what may be another key's value.

    A lost line break or an unclosed quote in `.env` makes the keys after it a part of this text.
    """
    text = mask(text)
    start, line_break, _ = text.partition("\n")
    start, equals, rest = start.partition("=")
    if line_break or rest.strip("="):  # base64 may end in `=`
        return f"{start}{equals}{HIDDEN}"
    return text


class Value(Generic[T]):
    """A variable's text, parsed only on demand, so that a bad one breaks only its readers.

    Args:
        field: what it is a value of.
        variable: where the text was read, such as SLURM_PROCID for the rank.
        text: the variable's text.
        source: what `mlenv show` prints as its source. By default, the variable.
        parse: gets the value out of the text. By default, the field's parser.
        derived_from: the variables that it is worked out from, if they hold something else.
    """

    def __init__(
        self,
        field: Field[T],
        variable: str,
        text: str,
        source: str | None = None,
        parse: Callable[[str], T] | None = None,
        *,
        derived_from: str = "",
    ) -> None:
        self.field: Final = field
        self.variable: Final = variable
        self.text: Final = text
        self.derived_from: Final = derived_from
        self._source: Final = source
        self._parse: Final = parse or field.parse

    def get(self) -> T:
        """Return the value, or raise a `ConfigError` with the text, its source and the fix."""
        try:
            return self._parse(self.text)
        except ConfigError:
            raise
        except ValueError as error:
            problem = str(error)
        # Out here, so that the parser's own exception, which may quote a secret, is not attached.
        raise ConfigError(f"{self} {problem}.")

    def as_field(self, field: Field[T]) -> Value[T]:
        derived_from = self.derived_from
        return Value(
            field, self.variable, self.text, self._source, self._parse, derived_from=derived_from
        )

    @property
    def source(self) -> str:
        if self.derived_from:
            return f"derived from {self.derived_from}"
        return self._source or self.variable

    @property
    def shown(self) -> str:
        """The text as a message may have it."""
        if self.field.secret:
            return HIDDEN
        text = censored(self.text)
        if len(text) > _LONGEST_SHOWN:
            text = text[:_LONGEST_SHOWN] + "..."
        if text and text.isprintable() and " " not in text:
            return text
        return repr(text)

    @property
    def origin(self) -> str:
        """The source as a message has it, after naming the variable."""
        is_inherited = (self.derived_from or self.source) == self.variable
        return "the environment" if is_inherited else self.source

    def __str__(self) -> str:
        return f"{self.variable}={self.shown} (from {self.origin})"


def known(field: Field[T], value: T, source: str) -> Value[T]:
    """Wrap a value that mlenv worked out by itself."""
    return Value(field, field.variable, str(value), source)


def deferred(field: Field[T], work_out: Callable[[Field[T]], Value[T] | None]) -> Value[T] | None:
    """Call `work_out`. If that meets a bad value, the error waits for a reader of `field`."""
    try:
        return work_out(field)
    except ConfigError as error:
        return failing(field, str(error))


def failing(field: Field[T], message: str) -> Value[T]:
    """Return a value that raises a `ConfigError` when it is read."""

    def fail(_: str) -> T:
        raise ConfigError(message)

    return Value(field, field.variable, "?", "unset", fail)


class Values:
    """At most one value for each field. Of several that are given, the last counts."""

    def __init__(self, *values: Value[Any] | None) -> None:
        self._by_field: Final[Mapping[AnyField, Value[Any]]] = {
            value.field: value for value in values if value is not None
        }

    def get(self, field: Field[T]) -> Value[T] | None:
        return self._by_field.get(field)

    def __getitem__(self, field: Field[T]) -> Value[T]:
        return self._by_field[field]

    def __contains__(self, field: AnyField) -> bool:
        return field in self._by_field

    def __iter__(self) -> Iterator[Value[Any]]:
        return iter(self._by_field.values())

    def has(self, *fields: AnyField) -> bool:
        return all(field in self._by_field for field in fields)

    def only(self, fields: Collection[AnyField]) -> Values:
        return Values(*(value for value in self if value.field in fields))

    def without(self, fields: Collection[AnyField]) -> Values:
        return Values(*(value for value in self if value.field not in fields))

    def where(self, counts: Callable[[Value[Any]], bool]) -> Values:
        """Return the values that `counts` accepts. If it raises for one, so does reading that."""

        def kept(value: Value[T]) -> Value[T] | None:
            return deferred(value.field, lambda _: value if counts(value) else None)

        return Values(*map(kept, self))


def significant(variable: str, text: str | None) -> str | None:
    """Return `text` without outer spaces, or None where it means unset."""
    text = (text or "").strip()
    if variable == LOCAL_RANK.variable and text == "-1":  # many scripts' word for "not distributed"
        return None
    return text or None


class Environment:
    """Variables, and the few other facts about a process that launchers go by."""

    def __init__(
        self,
        texts: Mapping[str, str],
        *,
        hostname: str | None = None,
        peer_pid: Callable[[str], int | None] = lambda _: None,
    ) -> None:
        self.texts: Final = texts
        self.hostname: Final = hostname
        self.peer_pid: Final = peer_pid  # of an inherited socket, by its descriptor

    def text(self, variable: str) -> str | None:
        """Return the variable's text; None if it is unset or empty."""
        return significant(variable, self.texts.get(variable))

    def read(
        self, field: Field[T], variable: str = "", parse: Callable[[str], T] | None = None
    ) -> Value[T] | None:
        """Read `field` from its own variable, or from the one named."""
        variable = variable or field.variable
        text = self.text(variable)
        return Value(field, variable, text, None, parse) if text else None

    def derive(self, field: Field[T], variable: str, how: Callable[[str], T]) -> Value[T] | None:
        """Work out `field` from a variable that holds something else, such as a list of hosts."""
        text = self.text(variable)
        return Value(field, variable, text, None, how, derived_from=variable) if text else None

    def read_table(self, table: Mapping[AnyField, str]) -> Values:
        """Read each field from the variable that `table` names for it."""
        return Values(*(self.read(field, variable) for field, variable in table.items()))

    def changed(self, changes: Mapping[str, str | None]) -> Environment:
        """Return a copy with other texts. None unsets a variable."""
        if not changes:
            return self
        merged = {**self.texts, **changes}
        texts = {name: text for name, text in merged.items() if text is not None}
        return Environment(texts, hostname=self.hostname, peer_pid=self.peer_pid)

    def without(self, variables: Iterable[str]) -> Environment:
        return self.changed(dict.fromkeys(variables))

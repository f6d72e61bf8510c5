"""`declare()`: users' own variables, on the same fields, layers and state as mlenv's."""

from __future__ import annotations

import contextlib
import copy
import typing
from collections.abc import Callable, Iterator
from dataclasses import replace
from types import EllipsisType
from typing import Any, Generic, NoReturn, overload

from mlenv.core.fields import T
from mlenv.core.values import HIDDEN, Value, Values, significant
from mlenv.errors import ConfigError, NotSetError, call_site, calling_frame
from mlenv.registry.caching import getter, watch_variable
from mlenv.registry.compiling import traceable
from mlenv.registry.current import Current, current
from mlenv.registry.declaration import AnyDeclaration, Declaration
from mlenv.registry.dotenv_syntax import OPT_OUT
from mlenv.registry.resolution import DEFAULT
from mlenv.registry.setters import assign
from mlenv.registry.state import state


class Variable(Generic[T]):
    """A variable of the user's own. `declare()` makes one."""

    def __init__(self, declaration: Declaration[T]) -> None:
        self._declaration = declaration
        self._get = _reader(self._value_or_default, declaration)
        self._get_optional = _reader(self._value_or_none, declaration)

    @property
    def name(self) -> str:
        return self._declaration.name

    def get(self) -> T:
        """Return the value, else the default. Without either, raise `NotSetError`."""
        return self._get()

    def get_optional(self) -> T | None:
        """Return the value, or None in place of the default."""
        return self._get_optional()

    def set(self, value: T, *, override: bool = False) -> None:
        """Assign the variable. A second assignment needs `override=True`."""
        assign(Values(self._checked(value)), override=override)

    @contextlib.contextmanager
    def scoped(self, value: T) -> Iterator[None]:
        """Assign the variable for one block, over any earlier assignment, then put it back."""
        checked = self._checked(value)
        with state.scope([self.name], fully=False):
            assign(Values(checked), override=True)
            yield

    def source(self) -> str:
        """Return where the value comes from, as `mlenv show` does."""
        if value := self._value():
            return value.source
        return "unset" if isinstance(self._declaration.default, EllipsisType) else DEFAULT

    def __repr__(self) -> str:
        return f"<Variable {self.name}, declared at {self._declaration.site}>"

    # Python would answer these for the object, where its value is meant.

    def __bool__(self) -> NoReturn:
        raise self._is_no_value("has no truth value")

    def __str__(self) -> NoReturn:
        raise self._is_no_value("is not text")

    def __format__(self, specification: str) -> NoReturn:
        raise self._is_no_value("is not text")

    def __fspath__(self) -> NoReturn:
        raise self._is_no_value("is not a path")

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, Variable):
            raise self._is_no_value("cannot be compared with a value")
        return self is other

    __hash__ = object.__hash__

    def _is_no_value(self, problem: str) -> TypeError:
        return TypeError(f"{self!r} {problem}. Call .get() for its value.")

    def __reduce__(self) -> tuple[object, ...]:
        return _in_another_process, (self._in_force(),)

    def _in_force(self) -> Declaration[T]:
        """Another module may have made the name a secret since."""
        latest = state.data.declared.get(self.name, self._declaration)
        return replace(self._declaration, secret=self._declaration.secret or latest.secret)

    def _value(self) -> Value[T] | None:
        return value_of(self._in_force(), current())

    def _value_or_none(self) -> T | None:
        value = self._value()
        return None if value is None else value.get()

    def _value_or_default(self) -> T:
        if value := self._value():
            return value.get()
        field = self._declaration.field
        if isinstance(field.default, EllipsisType):
            raise NotSetError(f"{field.not_set()}\n.env: {state.dotenv().whereabouts()}")
        return field.default

    def _checked(self, given: T) -> Value[T]:
        declaration, site = self._in_force(), call_site()
        text = declaration.conversion.format(given)
        value = Value(declaration.field, self.name, text, site)
        with contextlib.suppress(ConfigError):
            if significant(self.name, text) == text and value.get() == given:
                return value
        raise ConfigError(
            f"{self.name}={HIDDEN if declaration.secret else repr(given)} (from {site}) would not "
            f"read back as itself from the text {value.shown}. Pass a value of the type that "
            f"{declaration.call} gives."
        )


def value_of(declaration: Declaration[T], now: Current) -> Value[T] | None:
    """Return a declared variable's value. None means that it is certainly unset."""
    value, unreadable = now.setting(declaration.field), now.dotenv.found.unreadable
    if value is None and unreadable:
        raise ConfigError(
            f"{declaration.name} is not in the environment, and may be in {unreadable}. Fix that, "
            f"set the variable, {OPT_OUT}."
        )
    return value


def _reader(read: Callable[[], T], declaration: AnyDeclaration) -> Callable[[], T]:
    cached = getter(read, lambda: watch_variable(declaration.name))
    if typing.get_origin(declaration.kind) is not list:
        return cached
    return traceable(lambda: copy.copy(cached()))  # or one caller's change would reach the next


def _in_another_process(declaration: Declaration[T]) -> Variable[T]:
    if declaration.name not in state.data.declared:
        state.declare(declaration)
    return Variable(declaration)


# Classes stand apart from functions, or mypy would take `T` from the default.
@overload
def declare(
    name: str,
    type: type[T],
    *,
    default: None,
    doc: str = "",
    same_on_all_ranks: bool = False,
    secret: bool = False,
) -> Variable[T | None]: ...
@overload
def declare(
    name: str,
    type: type[T],
    *,
    default: T = ...,
    doc: str = "",
    same_on_all_ranks: bool = False,
    secret: bool = False,
) -> Variable[T]: ...
@overload
def declare(
    name: str,
    type: Callable[[str], T],
    *,
    default: None,
    doc: str = "",
    same_on_all_ranks: bool = False,
    secret: bool = False,
) -> Variable[T | None]: ...
@overload
def declare(
    name: str,
    type: Callable[[str], T],
    *,
    default: T = ...,
    doc: str = "",
    same_on_all_ranks: bool = False,
    secret: bool = False,
) -> Variable[T]: ...
def declare(
    name: str,
    type: Callable[..., object],
    *,
    default: object = ...,
    doc: str = "",
    same_on_all_ranks: bool = False,
    secret: bool = False,
) -> Variable[Any]:
    """Declare a variable of your own. It is read from the environment or `.env` when asked for.

    `type` is `str`, `int`, `float`, `bool`, `Path`, an `Enum`, a `list[...]` of those, or a
    function from text.

    Raises:
        ConfigError: the name or the type cannot be declared, or the default is of another type.
    """
    frame = calling_frame()
    call = call_site(), frame.f_globals.get("__name__", ""), frame.f_code.co_filename
    declaration = Declaration(name, type, default, doc, same_on_all_ranks, secret, *call).checked()
    with state.lock:
        declaration = declaration.after(state.data.declared.get(name))
        state.declare(declaration)
    return Variable(declaration)

"""`declare()`: users' own variables, on the same fields, layers and state as mlenv's."""

from __future__ import annotations

import contextlib
import copy
import typing
from collections.abc import Callable, Iterator
from dataclasses import replace
from types import EllipsisType
from typing import Any, Generic, overload

from mlenv.core.fields import T
from mlenv.core.values import HIDDEN, Value, Values, significant
from mlenv.errors import ConfigError, call_site, calling_frame
from mlenv.registry.current import current, getter, watch_variable
from mlenv.registry.declaration import AnyDeclaration, Declaration
from mlenv.registry.resolution import DEFAULT
from mlenv.registry.setters import assign
from mlenv.registry.state import state
from mlenv.registry.torch_bridge import traceable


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

    def __reduce__(self) -> tuple[object, ...]:
        return _in_another_process, (self._in_force(),)

    def _in_force(self) -> Declaration[T]:
        """Another module may have made the name a secret since."""
        latest = state.data.declared.get(self.name, self._declaration)
        return replace(self._declaration, secret=self._declaration.secret or latest.secret)

    def _value(self) -> Value[T] | None:
        return current().setting(self._in_force().field)

    def _value_or_none(self) -> T | None:
        value = self._value()
        return None if value is None else value.get()

    def _value_or_default(self) -> T:
        if value := self._value():
            return value.get()
        field = self._declaration.field
        if isinstance(field.default, EllipsisType):
            raise field.not_set()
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
    """
    frame = calling_frame()
    call = call_site(), frame.f_globals.get("__name__", ""), frame.f_code.co_filename
    declaration = Declaration(name, type, default, doc, same_on_all_ranks, secret, *call).checked()
    with state.lock:
        declaration = declaration.after(state.data.declared.get(name))
        state.declare(declaration)
    return Variable(declaration)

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
from mlenv.core.secrets import HIDDEN
from mlenv.core.values import Value, Values, significant
from mlenv.errors import ConfigError, call_site, calling_frame, site_of
from mlenv.registry.caching import cached, check_variable
from mlenv.registry.compiling import traceable
from mlenv.registry.current import current
from mlenv.registry.declaration import AnyDeclaration, Declaration
from mlenv.registry.declared import add_declaration, not_set, remember_secret, value_of
from mlenv.registry.resolution import DEFAULT
from mlenv.registry.scopes import scope
from mlenv.registry.setters import assign, log_assigned
from mlenv.registry.state import state


class Variable(Generic[T]):
    """A variable of the user's own. `declare()` makes one.

    It is no value itself, and raises `TypeError` if it is used as one: call `get()`. It can be
    pickled, and then reads the environment of the process that loads it.
    """

    def __init__(self, declaration: Declaration[T]) -> None:
        self._declaration = declaration
        self._get = _reader(self._value_or_default, declaration)
        self._get_optional = _reader(self._value_or_none, declaration)

    @property
    def name(self) -> str:
        """The name of the environment variable."""
        return self._declaration.name

    def get(self) -> T:
        """Return the value from `set()`, the environment or `.env`, else the default.

        Raises:
            NotSetError: there is neither a value nor a default.
            ConfigError: the text is not of the declared type.
        """
        return self._get()

    def get_optional(self) -> T | None:
        """Return the value, or None in place of the default.

        Raises:
            ConfigError: the text is not of the declared type.
        """
        return self._get_optional()

    def set(self, value: T, *, override: bool = False) -> None:
        """Assign the variable, for `get()` and in `os.environ`, until `reset()`.

        Args:
            value: a value of the declared type.
            override: whether to replace an earlier assignment.

        Raises:
            AlreadySetError: it has been assigned before, and `override` is false.
            ConfigError: the value would not read back as itself from its text.
        """
        values = Values(self._checked(value))
        assign(values, override=override)
        log_assigned(values)

    @contextlib.contextmanager
    def scoped(self, value: T) -> Iterator[None]:
        """Assign the variable for one block, over any earlier assignment, then put it back.

        Args:
            value: a value of the declared type.

        Raises:
            ConfigError: the value would not read back as itself from its text.

        Example:
            with STEPS.scoped(3):
                train()
        """
        values = Values(self._checked(value))
        with scope([self.name], restores_all=False):
            assign(values, override=True)
            log_assigned(values)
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
        """Return the declaration, as a secret if another module has made the name one since."""
        latest = state.data.declared.get(self.name, self._declaration)
        if latest.secret and not self._declaration.secret:
            return replace(self._declaration, secret=True)
        return self._declaration

    def _value(self) -> Value[T] | None:
        return value_of(self._in_force(), current())

    def _value_or_none(self) -> T | None:
        value = self._value()
        return None if value is None else value.get()

    def _value_or_default(self) -> T:
        if value := self._value():
            return value.get()
        default = self._declaration.default
        if isinstance(default, EllipsisType):
            raise not_set(self._declaration)
        return default

    def _checked(self, given: T) -> Value[T]:
        """Return `given` as text. A child sees only that, so it must mean the same."""
        declaration = self._in_force()
        site = call_site()
        text = declaration.conversion.format(given)
        remember_secret(declaration, text)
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
    """Return `read` with a cache in front."""
    get = cached(read, lambda: check_variable(declaration.name))
    if typing.get_origin(declaration.kind) is not list:
        return get
    return traceable(lambda: copy.copy(get()))  # or one caller's change would reach the next


def _in_another_process(declaration: Declaration[T]) -> Variable[T]:
    """Load a pickled variable. Stored pickles name this function."""
    if declaration.secret or declaration.name not in state.data.declared:
        add_declaration(declaration)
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
@overload
def declare(
    name: str,
    type: object,  # a `Literal`, which is no type to a type checker
    *,
    default: object = ...,
    doc: str = "",
    same_on_all_ranks: bool = False,
    secret: bool = False,
) -> Variable[Any]: ...
def declare(
    name: str,
    type: object,
    *,
    default: object = ...,
    doc: str = "",
    same_on_all_ranks: bool = False,
    secret: bool = False,
) -> Variable[Any]:
    """Declare a variable of your own. It is read from the environment or `.env` when asked for.

    Args:
        name: the environment variable.
        type: `str`, `int`, `float`, `bool`, `Path`, an `Enum`, a `Literal[...]`, a `list[...]` or
            `tuple[...]` of those, or a function from text.
        default: what `get()` returns if it is unset. Without one, `get()` raises then.
        doc: a description, for `mlenv show` and for that error.
        same_on_all_ranks: whether `init()` refuses ranks whose values differ.
        secret: whether to mask its text in all that mlenv prints or stores.

    Returns:
        A `Variable`, whose `get()` gives the value.

    Raises:
        ConfigError: the name or the type cannot be declared, the default is of another type, or
            another module has declared the name with another type or default.

    Example:
        LR = env.declare("LR", float, default=3e-4, doc="the peak learning rate")
        optimizer = torch.optim.AdamW(model.parameters(), lr=LR.get())
    """
    frame = calling_frame()
    declaration = Declaration(
        name=name,
        kind=type,
        default=default,
        doc=doc,
        same_on_all_ranks=same_on_all_ranks,
        secret=secret,
        site=site_of(frame),
        module=frame.f_globals.get("__name__", ""),
        file=frame.f_code.co_filename,
    ).checked()
    with state.lock:
        declaration = declaration.after(state.data.declared.get(name))
        add_declaration(declaration)
    return Variable(declaration)

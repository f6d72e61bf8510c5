"""The declared variables together: their values, the check of `init()`, and `settings()`."""

from __future__ import annotations

import contextlib
import enum
import math
import os
from collections.abc import Iterable
from types import EllipsisType
from typing import TYPE_CHECKING

from mlenv.core import secrets
from mlenv.core.fields import T
from mlenv.core.values import Value, censored
from mlenv.errors import ConfigError, NotSetError
from mlenv.registry.current import Current, current
from mlenv.registry.dotenv_file import OPT_OUT
from mlenv.registry.state import state

if TYPE_CHECKING:
    from mlenv.registry.declaration import AnyDeclaration, Declaration


def add_declaration(declaration: AnyDeclaration) -> None:
    with state.lock:
        state.data.declared[declaration.name] = declaration
        if declaration.secret:
            state.data.secret_names.add(declaration.name)
    if declaration.secret and declaration.default not in (None, ...):
        remember_secret(declaration, declaration.conversion.format(declaration.default))


def remember_secret(declaration: AnyDeclaration, text: str) -> None:
    """Have `text` masked from now on if the variable is a secret, and so each item of a list."""
    if not declaration.secret:
        return
    secrets.remember(declaration.name, text)
    if not declaration.conversion.is_custom:
        with contextlib.suppress(ValueError):
            parsed = declaration.conversion.parse(text)
            for item in parsed if isinstance(parsed, list | tuple) else [parsed]:
                secrets.remember(declaration.name, str(item))


def value_of(declaration: Declaration[T], now: Current) -> Value[T] | None:
    """Return a declared variable's value. None means that it is certainly unset."""
    value = now.setting(declaration.field)
    if value is not None:
        remember_secret(declaration, value.text)
    elif now.dotenv.unreadable:
        raise ConfigError(
            f"{declaration.name} is not in the environment, and may be in "
            f"{now.dotenv.unreadable[0]}. Fix that, set the variable, {OPT_OUT}."
        )
    return value


def not_set(declaration: AnyDeclaration) -> NotSetError:
    return NotSetError(f"{declaration.field.not_set()}\n.env: {state.dotenv().whereabouts()}")


def check_declared(*, is_before_roll_call: bool) -> None:
    """Raise one error for all declared variables that are set and malformed."""
    problems = malformed(is_before_roll_call=is_before_roll_call)
    # The roll call refuses a shared variable itself, and so tells the other ranks what is wrong.
    if not (is_before_roll_call and all(each.same_on_all_ranks for each in problems)):
        raise_all(problems.values())


def malformed(*, is_before_roll_call: bool) -> dict[AnyDeclaration, str]:
    """Return the error of each variable that is set and cannot be read."""
    now = current()
    problems = {}
    for declaration in tuple(now.data.declared.values()):
        entry = now.keys.entry(declaration.name)
        if is_before_roll_call and entry and entry.waits_for_roll_call:
            continue
        try:
            if value := now.setting(declaration.field):
                remember_secret(declaration, value.text)
                value.get()
        except ConfigError as error:
            problems[declaration] = str(error)
    return problems


def raise_all(problems: Iterable[str]) -> None:
    lines = list(problems)
    if len(lines) > 1:
        raise ConfigError(
            "\n  ".join([f"{len(lines)} declared variables need correcting:", *lines])
        )
    if lines:
        raise ConfigError(lines[0])


def settings() -> dict[str, object]:
    """Return every declared variable's value by name, fit for `json.dumps` and a run's log.

    A secret is `***`, also inside another value. A path is text, an enum member is its name, and a
    tuple is a list.

    Raises:
        ConfigError: lists every variable that is malformed, or unset and without a default.

    Example:
        env.print_master(json.dumps(env.settings()))
    """
    now = current()
    result = {}
    problems = []
    for name, declaration in tuple(now.data.declared.items()):
        try:
            result[name] = loggable_value(declaration, now)
        except ConfigError as error:
            problems.append(str(error))
    raise_all(problems)
    return result


def loggable_value(declaration: AnyDeclaration, now: Current) -> object:
    """Return a variable's value or default as data for JSON, without any secret.

    Raises:
        ConfigError: it is malformed, or has neither.
    """
    value = value_of(declaration, now)
    if value is None and isinstance(declaration.default, EllipsisType):
        raise ConfigError(str(declaration.field.not_set()))
    parsed = declaration.default if value is None else value.get()
    if declaration.secret and parsed is not None:
        return secrets.HIDDEN
    if value is None:
        return _as_data(parsed, None)
    if any(f"{name}=" in value.text for name in now.data.secret_names):
        return censored(value.text)  # an unclosed quote has run over the secret's line
    masked = secrets.mask(value.text)
    return _as_data(parsed, value.text) if masked == value.text else masked


def _as_data(item: object, text: str | None) -> object:
    """Convert a value. For an object of the user's, the `text` that it was read from says more."""
    if isinstance(item, enum.Enum):
        return item.name
    if item is None or isinstance(item, int) or (isinstance(item, float) and math.isfinite(item)):
        return item
    if isinstance(item, list | tuple):
        return [_as_data(each, None) for each in item]
    if isinstance(item, dict):
        return {secrets.mask(str(key)): _as_data(each, None) for key, each in item.items()}
    is_plain = isinstance(item, str | float | os.PathLike)
    return secrets.mask(str(item) if is_plain or text is None else text)

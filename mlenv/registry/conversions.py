"""Between text and the types that a variable can be declared with.

Bad text is a `ValueError` with the second half of a sentence, as for mlenv's own fields.
"""

from __future__ import annotations

import enum
import functools
import itertools
import math
import re
import typing
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import NamedTuple

from mlenv.core.fields import parse_switch

# Each would take the text apart into characters, or fail on any.
_CONTAINERS = (list, tuple, set, frozenset, dict, bytes, bytearray)


class Conversion(NamedTuple):
    """How a type is read from text, and written as text."""

    parse: Callable[[str], object]
    format: Callable[[object], str] = str
    is_custom: bool = False  # `parse` is a function of the user's


def conversion_for(kind: object) -> Conversion | None:
    """Return None if `kind` is nothing that text can be read as."""
    container = typing.get_origin(kind)
    if container not in (list, tuple):
        return _single(kind)
    kinds = typing.get_args(kind)
    has_any_length = container is list or kinds[1:] == (...,)
    if container is list and len(kinds) != 1:
        return None
    items = [_single(each) for each in (kinds[:1] if has_any_length else kinds)]
    if not items or None in items:
        return None
    return _sequence(container, [item for item in items if item], has_any_length)


def _single(kind: object) -> Conversion | None:
    if isinstance(kind, type) and kind in _PLAIN:
        return _PLAIN[kind]
    if isinstance(kind, enum.EnumMeta):
        return _enum(kind)
    if typing.get_origin(kind) is typing.Literal:
        choices = {_name_of_choice(choice): choice for choice in typing.get_args(kind)}
        return _choice(choices, f"is no choice. Use one of {', '.join(choices)}")
    if not callable(kind) or typing.get_origin(kind) or kind in _CONTAINERS:
        return None
    return _custom(kind)


def _parse_int(text: str) -> int:
    try:
        return int(text)
    except ValueError:
        raise ValueError("is not a whole number. Write one such as 32 or 10_000") from None


def _parse_float(text: str) -> float:
    try:
        number = float(text)
    except ValueError:
        number = math.nan
    has_overflowed = math.isinf(number) and "inf" not in text.lower()
    if math.isnan(number) or has_overflowed:
        raise ValueError("is not a number. Write one such as 0.5 or 1e-3")
    return number


def _format_bool(value: object) -> str:
    """Write 1 or 0, since other code that reads the variable most likely compares it with 1."""
    return str(int(value) if isinstance(value, bool) else value)


def _parse_path(text: str) -> Path:
    if re.search(r"[\x00-\x1f]", text):
        raise ValueError(
            "holds a control character. In .env, put a path with backslashes in single quotes"
        )
    try:
        return Path(text).expanduser()
    except RuntimeError:
        raise ValueError("begins with an unknown home directory. Write the full path") from None


_PLAIN: dict[type, Conversion] = {
    str: Conversion(str),
    int: Conversion(_parse_int),
    float: Conversion(_parse_float),
    bool: Conversion(parse_switch, _format_bool),
    Path: Conversion(_parse_path),
}


def _enum(kind: enum.EnumMeta) -> Conversion:
    """Read a member by its name or its value."""
    by_name: dict[str, enum.Enum] = dict(kind.__members__)
    members = {str(member.value): member for member in by_name.values()} | by_name
    return _choice(members, f"is no {kind.__name__}. Use one of {', '.join(by_name)}")


def _choice(choices: Mapping[str, object], problem: str) -> Conversion:
    """Read one of several words, in any letter case where that leaves no doubt."""

    def parse(text: str) -> object:
        if text in choices:
            return choices[text]
        alike = {choice for word, choice in choices.items() if word.casefold() == text.casefold()}
        if len(alike) != 1:
            raise ValueError(problem)
        return alike.pop()

    return Conversion(parse, _name_of_choice)


def _name_of_choice(choice: object) -> str:
    return choice.name if isinstance(choice, enum.Enum) else str(choice)


def _custom(function: Callable[[str], object]) -> Conversion:
    @functools.lru_cache(maxsize=1)  # `init()` reads the variable too, and the function may be slow
    def parse(text: str) -> object:
        try:
            return function(text)
        except Exception as error:
            name = getattr(function, "__name__", "its type")
            raise ValueError(f"is refused by {name} ({error!r}). Correct the value") from None

    return Conversion(parse, is_custom=True)


def _sequence(container: type, items: list[Conversion], has_any_length: bool) -> Conversion:
    """Read a list or a tuple. One of any length has a single conversion for all its items."""

    def parse(text: str) -> object:
        if container is tuple and text.startswith("(") and text.endswith(")"):
            text = text[1:-1]  # as in (0.9, 0.95)
            if re.search("['\"]", text):
                raise ValueError('has quotes in parentheses. Write it as a,b or as ["a", "b"]')
        parts = _json_items(text)
        if parts is None:
            parts = [part.strip() for part in text.split(",")]
        if not has_any_length and len(parts) != len(items):
            raise ValueError(f"has {len(parts)} item(s). Write {len(items)}, with commas between")
        return container(map(_parse_item, itertools.cycle(items), parts))

    def format(value: object) -> str:
        if not isinstance(value, list | tuple):
            return str(value)
        return ",".join(item.format(each) for item, each in zip(itertools.cycle(items), value))

    return Conversion(parse, format)


def _parse_item(item: Conversion, text: str) -> object:
    if not text:
        raise ValueError("has an empty item. Remove the extra comma")
    try:
        return item.parse(text)
    except ValueError as problem:
        raise ValueError(f"has the item {text[:80]!r}, which {problem}") from None


def _json_items(text: str) -> list[str] | None:
    """Return the items of a JSON array as texts; None if `text` is not meant as one."""
    if not (text.startswith("[") and text.endswith("]")):
        return None
    import json

    try:
        items = json.loads(text, parse_int=str, parse_float=str, parse_constant=str)
    except (ValueError, RecursionError):
        # Brackets can also belong to the items, as in `[::1],[::2]`.
        encloses_all = re.fullmatch(r"""\[(\s*["'].*|[^\[\]]*)\]""", text)
        if encloses_all and re.search("[,'\"]", text):
            raise ValueError('is no JSON array. Write it as a,b or as ["a", "b"]') from None
        return None
    if not all(isinstance(item, str | bool) for item in items):
        raise ValueError("has an item that is no text, number or switch. Remove it")
    return [json.dumps(item) if isinstance(item, bool) else item for item in items]

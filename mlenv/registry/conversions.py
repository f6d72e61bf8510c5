"""Between text and the types that a variable can be declared with.

Bad text is a `ValueError` with the second half of a sentence, as for mlenv's own fields.
"""

from __future__ import annotations

import enum
import math
import re
import typing
from collections.abc import Callable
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
    arguments = typing.get_args(kind)
    if typing.get_origin(kind) is list and len(arguments) == 1:
        item = _single(arguments[0])
        return None if item is None else _list_of(item)
    return _single(kind)


def _single(kind: object) -> Conversion | None:
    if isinstance(kind, enum.EnumMeta):
        return _enum(kind)
    if not callable(kind) or typing.get_origin(kind) or kind in _CONTAINERS:
        return None
    if kind is str:
        return Conversion(str)
    if kind is int:
        return Conversion(_parse_int)
    if kind is float:
        return Conversion(_parse_float)
    if kind is bool:
        return Conversion(parse_switch, _format_bool)
    if kind is Path:
        return Conversion(_parse_path)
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


def _enum(kind: enum.EnumMeta) -> Conversion:
    """Read a member by its name or its value, in any letter case where that leaves no doubt."""
    by_name: dict[str, enum.Enum] = dict(kind.__members__)
    members = {str(member.value): member for member in by_name.values()} | by_name

    def parse(text: str) -> enum.Enum:
        if text in members:
            return members[text]
        alike = {member for word, member in members.items() if word.casefold() == text.casefold()}
        if len(alike) != 1:
            raise ValueError(f"is no {kind.__name__}. Use one of {', '.join(by_name)}")
        return alike.pop()

    def format(value: object) -> str:
        return value.name if isinstance(value, enum.Enum) else str(value)

    return Conversion(parse, format)


def _custom(function: Callable[[str], object]) -> Conversion:
    def parse(text: str) -> object:
        try:
            return function(text)
        except Exception as error:
            name = getattr(function, "__name__", "its type")
            raise ValueError(f"is refused by {name} ({error!r}). Correct the value") from None

    return Conversion(parse, is_custom=True)


def _list_of(item: Conversion) -> Conversion:
    def parse_item(text: str) -> object:
        if not text:
            raise ValueError("has an empty item. Remove the extra comma")
        try:
            return item.parse(text)
        except ValueError as problem:
            raise ValueError(f"has the item {text[:80]!r}, which {problem}") from None

    def parse(text: str) -> list[object]:
        parts = _json_items(text)
        if parts is None:
            parts = [part.strip() for part in text.split(",")]
        return [parse_item(part) for part in parts]

    def format(value: object) -> str:
        return ",".join(map(item.format, value)) if isinstance(value, list) else str(value)

    return Conversion(parse, format)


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

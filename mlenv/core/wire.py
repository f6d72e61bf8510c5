"""Messages between processes, as JSON.

Whoever reaches a port can write to it. So nothing is ever unpickled, and what is read must have
exactly the types that its message declares.
"""

from __future__ import annotations

import dataclasses
import enum
import functools
import json
import types
import typing
from dataclasses import dataclass
from typing import Any, TypeVar

SIZE_LIMIT = 1 << 20
TEXT_LIMIT = 2000
UNCUT = {"is_cut": False}  # the metadata of a field whose text may be longer than that


@dataclass(frozen=True)
class Message:
    """A field is a `str`, `float`, `bool`, `int` from 0, enum or message. It may allow None."""


_Message = TypeVar("_Message", bound=Message)


def encode(message: Message) -> str:
    """Return one line of JSON. Long texts are cut."""
    return json.dumps([type(message).__name__, _to_data(message)])


def _to_data(message: Message) -> dict[str, object]:
    data: dict[str, object] = {}
    for field in dataclasses.fields(message):
        item = getattr(message, field.name)
        if isinstance(item, Message):
            item = _to_data(item)
        elif isinstance(item, enum.Enum):
            item = item.value
        elif isinstance(item, str) and field.metadata != UNCUT:
            item = item[:TEXT_LIMIT]
        data[field.name] = item
    return data


def decode(data: bytes, *kinds: type[_Message]) -> _Message | None:
    """Return the message in `data` if it is a well-formed one of `kinds`."""
    if len(data) > SIZE_LIMIT:
        return None
    try:
        name, content = json.loads(data)
        for kind in kinds:
            if kind.__name__ == name:
                return _from_data(content, kind)
    except (ValueError, TypeError, RecursionError):
        pass
    return None


def _from_data(content: object, kind: type[_Message]) -> _Message:
    if not isinstance(content, dict):
        raise TypeError(content)
    cached_by: type = kind
    annotations = _annotations_of(cached_by)
    names = annotations.keys() & content.keys()
    return kind(**{name: _checked(content[name], annotations[name]) for name in names})


@functools.cache
def _annotations_of(kind: type) -> dict[str, Any]:
    return typing.get_type_hints(kind)


def _checked(item: object, annotation: Any) -> object:
    """Return `item` as a value of that type, or raise `TypeError` or `ValueError`."""
    if isinstance(annotation, types.UnionType):  # X | None
        return None if item is None else _checked(item, typing.get_args(annotation)[0])
    if issubclass(annotation, Message):
        return _from_data(item, annotation)
    if issubclass(annotation, enum.Enum):
        return annotation(item)
    if annotation is float and type(item) is int:
        return item
    if type(item) is not annotation:
        raise TypeError(item)
    if type(item) is int and not 0 <= item < 2**63:
        raise ValueError(item)
    return item

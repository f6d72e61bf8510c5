"""The one use of python-dotenv's parser, which is not public but alone tells a statement's line."""

from __future__ import annotations

import io
import re
from collections.abc import Iterator
from typing import NamedTuple

# Before 1.2.4, python-dotenv takes such a comment for the value.
_ONLY_A_COMMENT = r"[^=]*=[^\S\n]+#"


class Statement(NamedTuple):
    line: int | None
    first_line: str
    key: str | None
    value: str | None


def statements(text: str, first_line: int = 1) -> Iterator[Statement]:
    try:
        from dotenv.parser import parse_stream
    except ImportError:
        from dotenv import dotenv_values

        values = dotenv_values(stream=io.StringIO(text), interpolate=False)
        yield from (Statement(None, "", key, value) for key, value in values.items())
        return

    for binding in parse_stream(io.StringIO(text)):
        statement = binding.original.string.lstrip()
        blank_lines = binding.original.string.removesuffix(statement).count("\n")
        line = first_line + binding.original.line - 1 + blank_lines
        first, _, rest = statement.partition("\n")
        value = "" if binding.value and re.match(_ONLY_A_COMMENT, first) else binding.value
        yield Statement(line, first.rstrip(), binding.key, value)
        if binding.error and rest:
            yield from statements(rest, line + 1)  # an unclosed quote ran over these lines

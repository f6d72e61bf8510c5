"""What the lines of a `.env` file say, or were meant to say, before references are expanded."""

from __future__ import annotations

import io
import re
from collections.abc import Iterator
from typing import Final, NamedTuple

from mlenv.core.fields import Field, T
from mlenv.core.values import HIDDEN, Value
from mlenv.errors import ConfigError

SIZE_LIMIT = 1 << 20
OPT_OUT = "or set MLENV_DOTENV to another file (empty for none)"
_MOST_BLANKS = 1000  # python-dotenv's time grows with the square of a run's length

_ONLY_A_COMMENT = r"[^=]*=[^\S\n]+#"  # which python-dotenv before 1.2.4 takes for the value
_OPENING_QUOTE = r"""[^=]*=\s*(["'])"""
_QUOTED_WINDOWS_PATH = r'[^=]*=\s*"(?:[A-Za-z]:|\.\.?|~)\\'
_CONTROL_CHARACTER = r"[\x00-\x1f]"
_BROKEN = r"(?:export\s+)?(\w+)(?:\s*[=:]\s*|\s+(?=[^#\s]))(.*)"
_WORD = r"""(?:"[^"]*"|'[^']*'|[^\s;])+"""
# How shells, Dockerfiles and YAML lists begin an assignment.
_KEYWORD = r"(?i)@?set|setx|setenv|export|env|declare|typeset|readonly|local|&&|-\w*"
_ASSIGNMENT = r"""(?i)["']?(?P<powershell>\$\{?env:)?(?P<key>\w+)\}?(?P<equals>=|$)"""


class Entry:
    """A key's text. One with a `problem` cannot be trusted, and raises when it is read."""

    def __init__(
        self,
        key: str,
        text: str,
        source: str,
        *,
        problem: str = "",
        is_single_quoted: bool = False,
        is_per_rank: bool = False,
    ) -> None:
        self.key: Final = key
        self.text: Final = text
        self.source: Final = source
        self.problem: Final = problem  # the second half of a sentence, with the fix
        self.is_single_quoted: Final = is_single_quoted
        self.is_per_rank: Final = is_per_rank  # it was expanded from a field such as RANK

    def value(self, field: Field[T]) -> Value[T]:
        def parse(text: str) -> T:
            if self.problem:
                raise ConfigError(f"{value} {self.problem}.")
            return field.parse(text)

        value = Value(field, self.key, self.text.strip(), self.source, parse)
        return value


def parse(text: str, name: str) -> list[Entry]:
    """Return the entries of the file called `name`, in order."""
    if any(len(run) > _MOST_BLANKS for run in re.findall(r"[^\S\n]{16,}", text)):
        raise ConfigError(f"{name} has over {_MOST_BLANKS} blanks in a row. Trim them, {OPT_OUT}.")
    entries: list[Entry] = []
    keys: set[str] = set()
    for statement in _statements(text):
        source = f"{name}:{statement.line}" if statement.line else name
        found = list(_entries_of(statement, source, keys))
        entries += found
        keys.update(entry.key for entry in found)
    return entries


class _Statement(NamedTuple):
    line: int | None
    first_line: str
    key: str | None
    value: str | None


def _entries_of(statement: _Statement, source: str, earlier_keys: set[str]) -> Iterator[Entry]:
    """Yield the statement's own entry, and one with a problem for each key that it misses."""
    line, key, value = statement.first_line, statement.key, statement.value
    meant = dict.fromkeys(_keys_meant(line))
    if key is not None and value is not None:
        opening = re.match(_OPENING_QUOTE, line)
        quote = opening[1] if opening else ""
        missed = [] if quote and key in meant else [other for other in meant if other != key]
        problem = _problem_of(line, value, missed)
        yield Entry(key, value, source, problem=problem, is_single_quoted=quote == "'")
        if not problem:  # the others are probably a part of the value, as in ARGS=a=1 b=2
            missed = [other for other in missed if other not in earlier_keys]
    elif broken := re.fullmatch(_BROKEN, line):
        missed = [other for other in meant if other != broken[1]]
        problem = f"is on a line that does not parse. Write it as {broken[1]}=value"
        yield Entry(broken[1], broken[2] or line, source, problem=problem)
    else:
        missed = list(meant)
    for other in missed:
        problem = f"is set in a way that only a shell reads. Write {other}=value on its own line"
        yield Entry(other, HIDDEN, source, problem=problem)


def _problem_of(line: str, value: str, other_keys: list[str]) -> str:
    """Return why a value that has parsed is not what its line means."""
    if "\0" in value:
        return "holds a NUL character, which no variable can. Remove it"
    if re.match(_QUOTED_WINDOWS_PATH, line) and re.search(_CONTROL_CHARACTER, value):
        return "is a path whose backslashes double quotes have made escapes. Use single quotes"
    if other_keys:
        is_list_of_pairs = "=" in re.split(r"[\s;]", value, maxsplit=1)[0]
        has_variable = any(key.isupper() for key in other_keys)
        if line.startswith("export ") or (has_variable and not is_list_of_pairs):
            return "runs into another key. Give each key a line of its own, or quote the value"
    return ""


def _statements(text: str, first_line: int = 1) -> Iterator[_Statement]:
    """The one use of python-dotenv's parser, which is not public but alone tells the lines."""
    try:
        from dotenv.parser import parse_stream
    except ImportError:
        from dotenv import dotenv_values

        values = dotenv_values(stream=io.StringIO(text), interpolate=False)
        yield from (_Statement(None, "", key, value) for key, value in values.items())
        return

    for binding in parse_stream(io.StringIO(text)):
        statement = binding.original.string.lstrip()
        blank_lines = binding.original.string.removesuffix(statement).count("\n")
        line = first_line + binding.original.line - 1 + blank_lines
        first, _, rest = statement.partition("\n")
        value = "" if binding.value and re.match(_ONLY_A_COMMENT, first) else binding.value
        yield _Statement(line, first.rstrip(), binding.key, value)
        if binding.error and rest:
            yield from _statements(rest, line + 1)  # an unclosed quote ran over these lines


def _keys_meant(line: str) -> Iterator[str]:
    """Yield the keys that the line would set in some shell."""
    words, after_command = re.findall(_WORD, line), False
    for position, word in enumerate(words, 1):
        if re.fullmatch(_KEYWORD, word):
            after_command = after_command or word not in ("export", "-", "&&")
            continue
        match = re.match(_ASSIGNMENT, word)
        if match and match["equals"]:
            yield match["key"]
            continue
        if match and (after_command or match["powershell"]) and position < len(words):
            yield match["key"]  # as in `setenv KEY value`
        return

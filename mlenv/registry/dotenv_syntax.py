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

# Patterns for a statement's first line, each with an example.
# KEY= # text, which python-dotenv before 1.2.4 takes for the value
_ONLY_A_COMMENT = r"[^=]*=[^\S\n]+#"
# KEY="
_OPENING_QUOTE = r"""[^=]*=\s*(["'])"""
# KEY="D:\runs"
_QUOTED_WINDOWS_PATH = r'[^=]*=\s*"(?:[A-Za-z]:|\.\.?|~)\\'
# KEY: value, or KEY value
_BROKEN = r"(?:export\s+)?(?P<key>\w+)(?:\s*[=:]\s*|\s+(?=[^#\s]))(?P<value>.*)"

_CONTROL_CHARACTER = r"[\x00-\x1f]"
_WORD = r"""(?:"[^"]*"|'[^']*'|[^\s;])+"""  # as a shell splits a line
# How shells, Dockerfiles and YAML lists begin an assignment.
_KEYWORD = r"(?i)@?set|setx|setenv|export|env|declare|typeset|readonly|local|&&|-\w*"
# KEY=, $env:KEY= or a bare KEY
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
        found = list(_entries_of(statement, f"{name}:{statement.line}", keys))
        entries += found
        keys.update(entry.key for entry in found)
    return entries


class _Statement(NamedTuple):
    """One assignment as python-dotenv sees it. A quoted value may span several lines."""

    line: int
    first_line: str
    key: str | None  # None for a comment, or if it does not parse
    value: str | None


def _entries_of(statement: _Statement, source: str, earlier_keys: set[str]) -> Iterator[Entry]:
    """Yield the statement's own entry, and one with a problem for each key that it misses.

    python-dotenv passes over `set LR=0.5`, and takes `A=1 LR=0.5` for one value. Without an entry
    that raises, LR would get its default in silence.
    """
    line = statement.first_line
    meant = list(dict.fromkeys(_keys_meant(line)))
    if statement.key is not None and statement.value is not None:
        opening = re.match(_OPENING_QUOTE, line)
        quote = opening[1] if opening else ""
        missed = [key for key in meant if key != statement.key]
        if quote and statement.key in meant:
            missed = []  # they are inside the quotes
        problem = _problem_of(line, statement.value, missed)
        yield Entry(
            statement.key, statement.value, source, problem=problem, is_single_quoted=quote == "'"
        )
        if not problem:  # the others are probably a part of the value, as in ARGS=a=1 b=2
            missed = [key for key in missed if key not in earlier_keys]
    elif broken := re.fullmatch(_BROKEN, line):
        missed = [key for key in meant if key != broken["key"]]
        problem = f"is on a line that does not parse. Write it as {broken['key']}=value"
        yield Entry(broken["key"], broken["value"] or line, source, problem=problem)
    else:
        missed = meant
    for key in missed:
        problem = f"is set in a way that only a shell reads. Write {key}=value on its own line"
        yield Entry(key, HIDDEN, source, problem=problem)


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
    """Split `text` with python-dotenv's parser, which is not public but alone tells the lines."""
    from dotenv.parser import parse_stream

    for binding in parse_stream(io.StringIO(text)):
        statement = binding.original.string.lstrip()
        blank_lines = binding.original.string.removesuffix(statement).count("\n")
        line = first_line + binding.original.line - 1 + blank_lines
        first, _, rest = statement.partition("\n")
        value = binding.value
        if value and re.match(_ONLY_A_COMMENT, first):
            value = ""
        yield _Statement(line, first.rstrip(), binding.key, value)
        if binding.error and rest:
            yield from _statements(rest, line + 1)  # an unclosed quote ran over these lines


def _keys_meant(line: str) -> Iterator[str]:
    """Yield the keys that the line would set in some shell."""
    words = re.findall(_WORD, line)
    needs_no_equals = False  # as in `setenv KEY value`
    for position, word in enumerate(words, 1):
        if re.fullmatch(_KEYWORD, word):
            if word not in ("export", "-", "&&"):
                needs_no_equals = True
            continue
        match = re.match(_ASSIGNMENT, word)
        if match is None:
            return
        if match["equals"]:
            yield match["key"]
            continue
        has_value = position < len(words)
        if has_value and (needs_no_equals or match["powershell"]):
            yield match["key"]
        return

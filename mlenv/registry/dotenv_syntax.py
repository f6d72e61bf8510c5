"""What the lines of a `.env` file say, or were meant to say, before references are filled in.

What a line says is for python-dotenv's parser to tell. Where that is plainly not what the line
means, its entry gets a *doubt*. A key of the script's is exported all the same, but mlenv itself
takes no such value: not for a getter, a declared variable or one of the job's keys.
"""

from __future__ import annotations

import io
import re
from collections.abc import Iterator
from typing import NamedTuple

from dotenv.parser import parse_stream

from mlenv.core.fields import Field, T
from mlenv.core.secrets import HIDDEN
from mlenv.core.values import Value
from mlenv.errors import ConfigError

FORMS = "Only $NAME, ${NAME} and ${NAME:-text} are expanded"
_MOST_REFERENCES = 1000  # in a value. Before 1.2.5, python-dotenv's time grows with their square.

# Patterns for a statement's first line, each with an example.
# KEY=value, as most lines are, in which nothing can be amiss
_PLAIN = re.compile(r"\w+=[\w./:@,+-]*")
# KEY= # text, which python-dotenv before 1.2.4 takes for the value
_ONLY_A_COMMENT = r"[^=]*=[^\S\n]+#"
# KEY="
_OPENING_QUOTE = r"""[^=]*=\s*(["'])"""
# KEY="D:\runs"
_QUOTED_WINDOWS_PATH = r'[^=]*=\s*"(?:[A-Za-z]:|\.\.?|~)\\'
# KEY: value, or KEY value
_BROKEN = r"(?:export\s+)?(?P<key>\w+)(?:\s*[=:]\s*|\s+(?=[^#\s])).*"

# Patterns for a value. Other text after a colon is no shell's, as in Hydra's `${now:%H}`.
_NESTED = r"\$\{(?:(?!\$\{)[^}])*\$\{"
_SHELL_OPERATOR = r"\$\{\w+:[?=+\d]"
_COMMAND = r"\$\((?:\(|[a-z]{2,}[ )])"
_CONTROL_CHARACTER = r"[\x00-\x1f]"

_WORD = r"""(?:"[^"]*"|'[^']*'|[^\s;])+"""  # as a shell splits a line
# How shells, Dockerfiles and YAML lists begin an assignment.
_KEYWORD = r"(?i)@?set|setx|setenv|export|env|declare|typeset|readonly|local|&&|-\w*"
# KEY=, $env:KEY= or a bare KEY
_ASSIGNMENT = r"""(?i)["']?(?P<powershell>\$\{?env:)?(?P<key>\w+)\}?(?P<equals>=|$)"""


class Entry(NamedTuple):
    """A key of a file. Its `error` and `doubt` are the second half of a sentence, with the fix."""

    key: str
    text: str | None  # None where python-dotenv gives it no value
    source: str
    is_named: bool  # as its file is
    error: str = ""  # why it cannot be exported, or read
    doubt: str = ""  # why mlenv does not read it
    is_single_quoted: bool = False
    is_per_rank: bool = False  # it refers to a field such as RANK
    is_incomplete: bool = False  # it refers to something that is not set, or not known yet

    def __repr__(self) -> str:
        return f"<entry {self.key} at {self.source}>"  # the text may be a secret

    @property
    def problem(self) -> str:
        return self.error or self.doubt

    @property
    def has_references(self) -> bool:
        return self.text is not None and "$" in self.text and not self.error

    @property
    def waits_for_roll_call(self) -> bool:
        return self.is_per_rank and self.is_incomplete

    def value(self, field: Field[T]) -> Value[T]:
        """Return the entry as a value, which raises when it is read if there is a problem."""
        text = HIDDEN if self.text is None else self.text.strip()
        if not self.problem:
            return Value(field, self.key, text, self.source)

        def refuse(_: str) -> T:
            raise ConfigError(f"{value} {self.problem}.")

        value = Value(field, self.key, text, self.source, refuse)
        return value


def parse(text: str, name: str, *, is_named: bool) -> list[Entry]:
    """Return the entries of the file called `name`, in order."""
    entries: list[Entry] = []
    keys: set[str] = set()
    for number, line, key, value in _statements(text):
        entry = Entry(key, value, f"{name}:{number}", is_named)
        found = [entry] if _PLAIN.fullmatch(line) else list(_checked(entry, line, keys))
        entries += found
        keys.update([each.key for each in found])
    return entries


def _statements(text: str, start: int = 1) -> Iterator[tuple[int, str, str, str | None]]:
    """Yield each statement's line number, first line, key and value. The key may be empty.

    python-dotenv's parser is not public, but alone tells the lines.
    """
    for binding in parse_stream(io.StringIO(text)):
        statement = binding.original.string.lstrip()
        blank_lines = binding.original.string.removesuffix(statement).count("\n")
        number = start + binding.original.line - 1 + blank_lines
        first, _, rest = statement.partition("\n")
        yield number, first.rstrip(), binding.key or "", binding.value
        if binding.error and rest:
            yield from _statements(rest, number + 1)  # an unclosed quote ran over these lines


def _checked(entry: Entry, line: str, earlier_keys: set[str]) -> Iterator[Entry]:
    """Yield a statement's own entry, and one in doubt for each key that it misses.

    python-dotenv passes over `set LR=0.5`, and takes `A=1 LR=0.5` for one value. Without an entry
    that raises, LR would get its default in silence.
    """
    meant = list(dict.fromkeys(_keys_meant(line)))
    if entry.text is not None:
        opening = re.match(_OPENING_QUOTE, line)
        quote = opening[1] if opening else ""
        missed = [key for key in meant if key != entry.key]
        if quote and entry.key in meant:
            missed = []  # they are inside the quotes
        text = "" if re.match(_ONLY_A_COMMENT, line) else entry.text
        doubt = _doubt_about_line(line, text, missed) or _doubt_about_dollars(text, quote)
        yield entry._replace(
            text=text, error=_error_in(text), doubt=doubt, is_single_quoted=quote == "'"
        )
        if not doubt:  # the others are probably a part of the value, as in ARGS=a=1 b=2
            missed = [key for key in missed if key not in earlier_keys]
    elif entry.key:
        missed = []
        if not line.startswith("export "):  # which in a shell leaves an earlier value as it is
            yield entry
    elif broken := re.fullmatch(_BROKEN, line):
        missed = [key for key in meant if key != broken["key"]]
        doubt = f"is on a line that does not parse. Write it as {broken['key']}=value"
        yield entry._replace(key=broken["key"], doubt=doubt)
    else:
        missed = meant
    for key in missed:
        doubt = f"is set in a way that only a shell reads. Write {key}=value on its own line"
        yield entry._replace(key=key, text=None, doubt=doubt)


def _error_in(text: str) -> str:
    if "\0" in text:
        return "holds a NUL character, which no variable can. Remove it"
    if text.count("${") > _MOST_REFERENCES:
        return f"has over {_MOST_REFERENCES} references. Shorten it"
    return ""


def _doubt_about_line(line: str, text: str, other_keys: list[str]) -> str:
    if re.match(_QUOTED_WINDOWS_PATH, line) and re.search(_CONTROL_CHARACTER, text):
        return "is a path whose backslashes double quotes have made escapes. Use single quotes"
    if other_keys:
        is_list_of_pairs = "=" in re.split(r"[\s;]", text, maxsplit=1)[0]
        has_variable = any(key.isupper() for key in other_keys)
        if line.startswith("export ") or (has_variable and not is_list_of_pairs):
            return "runs into another key. Give each key a line of its own, or quote the value"
    return ""


def _doubt_about_dollars(text: str, quote: str) -> str:
    if re.search(_NESTED, text):
        return f"has a reference inside another. {FORMS}; give each a key of its own"
    if quote != "'" and (re.search(_SHELL_OPERATOR, text) or re.search(_COMMAND, text)):
        return (
            f"has a form that only a shell expands. {FORMS}. To keep the text as it is, put it in "
            "single quotes"
        )
    return ""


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

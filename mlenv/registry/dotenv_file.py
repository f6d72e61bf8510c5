"""Finding and reading a `.env` file."""

from __future__ import annotations

import io
import os
import stat
from collections.abc import Collection, Iterator
from typing import Final, NamedTuple

from mlenv.core import process
from mlenv.core.fields import DOTENV, STANDARD_VARIABLES, Field, T
from mlenv.core.values import Value, significant
from mlenv.errors import ConfigError, short_path
from mlenv.registry.dotenv_syntax import OPT_OUT, SIZE_LIMIT, Contents, Entry, parse

TORCH_PREFIXES = ("NCCL_", "GLOO_", "TORCH_")
_OUR_PREFIXES = ("MLENV_", *TORCH_PREFIXES)


def is_ours(key: str) -> bool:
    return key in STANDARD_VARIABLES or key.startswith(_OUR_PREFIXES)


class File:
    """A file's text. It is parsed only for a key that it mentions: API keys cost no import."""

    def __init__(self, path: str, text: str, *, override: bool = False) -> None:
        self.path: Final = path
        self.text: Final = text
        self._name, self._override = short_path(path), override
        self._contents: Contents | None = None

    def contents(self) -> Contents:
        if self._contents is None:
            self._contents = parse(self.text, self._name, override=self._override)
        return self._contents

    def mentions(self, words: Collection[str]) -> bool:
        return any(word in self.text for word in words)


class Dotenv(NamedTuple):
    """The file that was found, and then those that `load_dotenv()` has added."""

    files: tuple[File, ...] = ()
    searched: str = ""  # where mlenv looked, or why it did not
    warnings: tuple[str, ...] = ()

    def entries(self, *words: str) -> dict[str, Entry]:
        """Return the last entry for each key, from the files that mention one of `words`."""
        files = [file for file in self.files if file.mentions(words)]
        return {entry.key: entry for file in files for entry in file.contents().entries}

    def read(self, field: Field[T]) -> Value[T] | None:
        entry = self.entries(field.variable).get(field.variable)
        return entry.value(field) if entry and significant(entry.key, entry.text) else None

    def missed(self, declared: Collection[str]) -> Iterator[tuple[str, str]]:
        """Yield each known key that a line means to set but does not, with that line."""
        for file in self.files:
            if file.mentions((*STANDARD_VARIABLES, *_OUR_PREFIXES, *declared)):
                missed = file.contents().missed
                yield from ((key, line) for key, line in missed if is_ours(key) or key in declared)

    def with_file(self, file: File) -> Dotenv:
        others = [old for old in self.files if (old.path, old.text) != (file.path, file.text)]
        return self._replace(files=(*others, file))


class Search(NamedTuple):
    path: str | None
    searched: str
    is_named: bool = False
    warnings: tuple[str, ...] = ()


def is_disabled() -> bool:
    return os.environ.get("PYTHON_DOTENV_DISABLED", "").lower() in ("1", "true", "t", "yes", "y")


def find_and_read(import_directory: str | None) -> Dotenv:
    path, searched, is_named, warnings = find(import_directory)
    if path is None:
        return Dotenv((), searched, warnings)
    try:
        return Dotenv((read(path),), searched, warnings)
    except OSError as error:
        if is_named:
            raise unreadable(path, error) from None
        return Dotenv((), searched, (*warnings, _passed_over(path, f"{error.strerror}")))


def find(import_directory: str | None) -> Search:
    """Look from the working directory, then from the one at import, which Hydra, say, has left."""
    if is_disabled():
        return Search(None, "PYTHON_DOTENV_DISABLED is set")
    starts = list(filter(None, (process.working_directory(), import_directory)))
    named = os.environ.get(DOTENV.variable)
    if named is not None and not named.strip():
        return Search(None, f"{DOTENV.variable} is empty")
    if named is not None:
        path = require(named.strip(), DOTENV.variable, starts)
        return Search(path, f"{DOTENV.variable} names it", is_named=True)

    directories = dict.fromkeys(each for start in starts for each in _up_to_checkout(start))
    searched, warnings = f"looked in {', '.join(directories)}", list[str]()
    for path in (os.path.join(directory, ".env") for directory in directories):
        if os.path.isfile(path):
            return Search(path, searched, warnings=tuple(warnings))
        if os.path.lexists(path) and not os.path.isdir(path):  # that is a virtual environment
            warnings.append(_passed_over(path, _what_it_is(path)))
    return Search(None, searched, warnings=tuple(warnings))


def require(path: str, named_by: str, starts: Collection[str] = ()) -> str:
    """Return the full path of a regular file; a relative one may be below one of `starts`."""
    candidates = [os.path.join(start, os.path.expanduser(path)) for start in starts or [""]]
    full_path = os.path.abspath(next(filter(os.path.lexists, candidates), candidates[0]))
    if not os.path.isfile(full_path) and full_path != os.devnull:
        raise ConfigError(f"{named_by} names {path!r}, but {_what_it_is(full_path)}. Fix the path.")
    return full_path


def _what_it_is(path: str) -> str:
    try:
        mode = os.stat(path).st_mode
    except FileNotFoundError:
        return "it is a link to nothing" if os.path.islink(path) else "there is no such file"
    except OSError as error:
        return f"it cannot be reached ({error.strerror})"
    if stat.S_ISFIFO(mode):
        return "it is a pipe (FIFO), not a regular file that every rank and worker can read"
    return "it is a directory" if stat.S_ISDIR(mode) else "it is not a regular file"


def _passed_over(path: str, reason: str) -> str:
    return f"ignoring {path}, which cannot be read: {reason}. Fix that, {OPT_OUT}."


def _up_to_checkout(start: str) -> list[str]:
    """Return `start`, and inside a git checkout its parents up to the root."""
    directories = [start]
    while not os.path.exists(os.path.join(directories[-1], ".git")):
        parent = os.path.dirname(directories[-1])
        if parent == directories[-1]:
            return [start]
        directories.append(parent)
    return directories


def unreadable(path: str, error: OSError) -> ConfigError:
    return ConfigError(f"Cannot read {path}: {error.strerror}. Fix that, {OPT_OUT}.")


def read(path: str, *, override: bool = False) -> File:
    import json

    with open(path, "rb") as file:
        data = file.read(SIZE_LIMIT + 1)
    if len(data) > SIZE_LIMIT:
        raise ConfigError(f"{path} is over 1 MiB, too large for a .env. Trim it, {OPT_OUT}.")
    encoding = json.detect_encoding(data)  # UTF-8, -16 or -32, with or without a byte order mark
    errors = "surrogateescape" if encoding.startswith("utf-8") else "replace"
    text = io.TextIOWrapper(io.BytesIO(data), encoding, errors).read()
    # DOS ends a file with ^Z, and files that were joined have a byte order mark in the middle.
    return File(path, text.rstrip("\x1a").replace("\n\ufeff", "\n"), override=override)

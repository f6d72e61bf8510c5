"""Finding and reading a `.env` file."""

from __future__ import annotations

import io
import os
import re
import stat
from collections.abc import Collection
from typing import Final, NamedTuple

from mlenv.core import process
from mlenv.core.fields import DOTENV
from mlenv.errors import ConfigError, short_path
from mlenv.registry.dotenv_syntax import OPT_OUT, SIZE_LIMIT, Entry, parse


class File:
    """A file's text. It is parsed only for a key that it mentions: API keys cost no import."""

    def __init__(self, path: str, text: str, *, override: bool = False) -> None:
        self.path: Final = path
        self.text: Final = text
        self.override: Final = override  # its references prefer its own keys to the environment
        self._name = short_path(path)
        self._entries: list[Entry] | None = None
        self._words = set(re.findall(r"\w+", text))
        self._has_references = "$" in text
        self._keys_with_references: set[str] = set()

    def entries(self) -> list[Entry]:
        """Return the entries in the file's order, with their references not yet expanded."""
        if self._entries is None:
            entries = parse(self.text, self._name)
            self._keys_with_references = {entry.key for entry in entries if "$" in entry.text}
            self._entries = entries
        return self._entries

    def mentions(self, key: str) -> bool:
        """Tell whether `key` may be one of the file's, without parsing it for that."""
        return key in self._words

    def may_expand(self, key: str) -> bool:
        """Tell whether the value of `key` may depend on other variables."""
        if self._entries is None:
            return self._has_references and self.mentions(key)
        return key in self._keys_with_references


class Dotenv(NamedTuple):
    """The file that was found, and then those that `load_dotenv()` has added."""

    files: tuple[File, ...] = ()
    searched: str = ""  # where mlenv looked, or why it did not
    warnings: tuple[str, ...] = ()
    unreadable: str = ""  # a file that was found, and why it cannot be read

    def with_file(self, file: File) -> Dotenv:
        """Return this with `file` last, where its keys beat the others'."""
        others = [old for old in self.files if old.path != file.path or old.text != file.text]
        return self._replace(files=(*others, file))

    def whereabouts(self) -> str:
        """Return the files' paths, or where mlenv has looked for one."""
        return ", ".join(file.path for file in self.files) or f"none ({self.searched})"


class Search(NamedTuple):
    """The outcome of looking for the file."""

    path: str | None
    searched: str  # where mlenv looked, or why it did not
    is_named: bool = False  # by MLENV_DOTENV, so that the user counts on it
    warnings: tuple[str, ...] = ()
    unreadable: str = ""  # the first file that was passed over, and why it cannot be read


def is_disabled() -> bool:
    """Tell whether python-dotenv's own switch has turned `.env` off."""
    return os.environ.get("PYTHON_DOTENV_DISABLED", "").lower() in ("1", "true", "t", "yes", "y")


def find_and_read(import_directory: str | None) -> Dotenv:
    """Return the process's file. One that cannot be read is an error only if it was named."""
    search = find(import_directory)
    nothing = Dotenv((), search.searched, search.warnings, search.unreadable)
    if search.path is None:
        return nothing
    try:
        return nothing.with_file(read(search.path))
    except OSError as error:
        if search.is_named:
            raise unreadable(search.path, error) from None
        problem = f"{search.path}, which cannot be read: {error.strerror}"
        return nothing._replace(warnings=(*search.warnings, _ignoring(problem)), unreadable=problem)


def find(import_directory: str | None) -> Search:
    """Look from the working directory, then from the one at import, which Hydra, say, has left."""
    if is_disabled():
        return Search(None, "PYTHON_DOTENV_DISABLED is set")
    starts = [start for start in (process.working_directory(), import_directory) if start]
    named = os.environ.get(DOTENV.variable)
    if named is not None and not named.strip():
        return Search(None, f"{DOTENV.variable} is empty")
    if named is not None:
        path = require(named.strip(), DOTENV.variable, starts)
        return Search(path, f"{DOTENV.variable} names it", is_named=True)

    directories = dict.fromkeys(each for start in starts for each in _up_to_checkout(start))
    search = Search(None, f"looked in {', '.join(directories)}")
    for directory in directories:
        path = os.path.join(directory, ".env")
        if not os.path.lexists(path) or os.path.isdir(path):  # that is a virtual environment
            continue
        if _is_a_strangers(path):
            warning = (
                f"ignoring {path}, which another user has put into a directory that all can write "
                "to. If you trust it, name it in MLENV_DOTENV."
            )
            search = search._replace(warnings=(*search.warnings, warning))
        elif os.path.isfile(path):
            return search._replace(path=path)
        else:
            problem = f"{path}, which cannot be read: {_what_it_is(path)}"
            search = search._replace(
                warnings=(*search.warnings, _ignoring(problem)),
                unreadable=search.unreadable or problem,
            )
    return search


def _is_a_strangers(path: str) -> bool:
    """Tell whether anyone could have planted the file, as in /tmp, and someone else has.

    The directory's owner is trusted, who could write there anyway. In a container that is often
    the user under another id.
    """
    if not hasattr(os, "geteuid"):
        return False
    try:
        directory = os.stat(os.path.dirname(path))
        file = os.lstat(path)
    except OSError:
        return False  # it has just gone, which reading it will tell
    is_open_to_all = bool(directory.st_mode & stat.S_IWOTH)
    return is_open_to_all and file.st_uid not in (os.geteuid(), directory.st_uid, 0)


def require(path: str, named_by: str, starts: Collection[str] = ()) -> str:
    """Return the full path of a regular file; a relative one may be below one of `starts`."""
    candidates = [os.path.join(start, os.path.expanduser(path)) for start in starts or [""]]
    existing = [candidate for candidate in candidates if os.path.lexists(candidate)]
    full_path = os.path.abspath(existing[0] if existing else candidates[0])
    if not os.path.isfile(full_path) and full_path != os.devnull:
        raise ConfigError(f"{named_by} names {path!r}, but {_what_it_is(full_path)}. Fix the path.")
    return full_path


def _what_it_is(path: str) -> str:
    """Return why `path` is not a file that can be read."""
    try:
        mode = os.stat(path).st_mode
    except FileNotFoundError:
        return "it is a link to nothing" if os.path.islink(path) else "there is no such file"
    except OSError as error:
        return f"it cannot be reached ({error.strerror})"
    if stat.S_ISFIFO(mode):
        return "it is a pipe (FIFO), not a regular file that every rank and worker can read"
    return "it is a directory" if stat.S_ISDIR(mode) else "it is not a regular file"


def _ignoring(problem: str) -> str:
    return f"ignoring {problem}. Fix that, {OPT_OUT}."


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
    """Read and decode a file. Raise `OSError`, or `ConfigError` if it is too large."""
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

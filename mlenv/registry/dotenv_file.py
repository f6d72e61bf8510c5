"""Reading a `.env` file, and the files that a process has read."""

from __future__ import annotations

import io
import os
import re
import stat
from typing import TYPE_CHECKING, Final, NamedTuple

from mlenv.errors import ConfigError, short_path

if TYPE_CHECKING:
    from mlenv.registry.dotenv_syntax import Entry

SIZE_LIMIT = 1 << 20
OPT_OUT = "or set MLENV_DOTENV to another file (empty for none)"
PIPE_TIME_LIMIT = 30.0  # a password manager may first ask its user
_MOST_BLANKS = 1000  # python-dotenv's time grows with the square of a run's length


class File:
    """A file's text. It is parsed only for a key that it mentions: API keys cost no import.

    Attributes:
        is_named: the user has named it, so all its keys are exported. Otherwise it was *found*.
        override: its references prefer its own keys to the environment.
    """

    def __init__(self, path: str, text: str, *, is_named: bool, override: bool = False) -> None:
        self.path: Final = path
        self.text: Final = text
        self.is_named: Final = is_named
        self.override: Final = override
        self._name = short_path(path)
        self._entries: list[Entry] | None = None
        self._words = set(re.findall(r"\w+", text))
        self._has_references = "$" in text
        self._keys_with_references: set[str] = set()

    def entries(self) -> list[Entry]:
        """Return the entries in the file's order, with their references not yet filled in."""
        if self._entries is None:
            from mlenv.registry.dotenv_syntax import parse

            self._check_blanks()
            entries = parse(self.text, self._name, is_named=self.is_named)
            self._keys_with_references = {each.key for each in entries if each.has_references}
            self._entries = entries
        return self._entries

    def _check_blanks(self) -> None:
        if any(len(run) > _MOST_BLANKS for run in re.findall(r"[^\S\n]{16,}", self.text)):
            excess = f"has over {_MOST_BLANKS} blanks in a row"
            raise ConfigError(f"{self._name} {excess}. Trim them, {OPT_OUT}.")

    def mentions(self, key: str) -> bool:
        """Tell whether `key` may be one of the file's, without parsing it for that."""
        return key in self._words

    def may_expand(self, key: str) -> bool:
        """Tell whether the value of `key` may depend on other variables."""
        if self._entries is None:
            return self._has_references and self.mentions(key)
        return key in self._keys_with_references


class Unreadable(NamedTuple):
    """A file that was found, and passed over."""

    path: str
    why: str

    def __str__(self) -> str:
        return f"{self.path}, which cannot be read: {self.why}"


class Dotenv(NamedTuple):
    """The files of one process. The keys of a later one beat those of an earlier one."""

    own: File | None = None  # the one that was found, or that MLENV_DOTENV names
    added: tuple[File, ...] = ()  # by `--env-file` and `load_dotenv()`
    searched: str = ""  # where mlenv looked, or why it did not
    strangers: tuple[str, ...] = ()  # the paths of other users' files, which were passed over
    unreadable: tuple[Unreadable, ...] = ()
    exported_by_launcher: frozenset[str] = frozenset()  # keys of `own`, in a rank

    @property
    def files(self) -> tuple[File, ...]:
        return self.added if self.own is None else (self.own, *self.added)

    def with_file(self, file: File) -> Dotenv:
        """Return this with `file` last."""
        others = [old for old in self.added if old.path != file.path or old.text != file.text]
        unreadable = [each for each in self.unreadable if each.path != file.path]
        return self._replace(added=(*others, file), unreadable=tuple(unreadable))

    def paths(self) -> list[str]:
        return list(dict.fromkeys(file.path for file in self.files))

    def whereabouts(self) -> str:
        """Return the files' paths, or where mlenv has looked for one."""
        return ", ".join(self.paths()) or f"none ({self.searched})"

    def warnings(self) -> list[str]:
        """Return a warning for each file that was passed over."""
        messages = [
            f"ignoring {path}, which another user has put into a directory that all can write to. "
            "If you trust it, name it in MLENV_DOTENV."
            for path in self.strangers
        ]
        return messages + [f"ignoring {each}. Fix that, {OPT_OUT}." for each in self.unreadable]


def is_pipe(path: str) -> bool:
    try:
        return stat.S_ISFIFO(os.stat(path).st_mode)
    except OSError:
        return False


def why_no_file(path: str) -> str | None:
    """Return why `path` is not a regular file; None if it is one."""
    try:
        mode = os.stat(path).st_mode
    except FileNotFoundError:
        return "it is a link to nothing" if os.path.islink(path) else "there is no such file"
    except OSError as error:
        return f"it cannot be reached ({error.strerror})"
    if stat.S_ISREG(mode) or path == os.devnull:
        return None
    if stat.S_ISFIFO(mode):
        return "it is a pipe (FIFO), which is read only by load_dotenv() or where it is named"
    return "it is a directory" if stat.S_ISDIR(mode) else "it is not a regular file"


def read_named(path: str, named_by: str, *, override: bool = False) -> File:
    """Read a file or a pipe that the user counts on, or raise `ConfigError`."""
    full_path = os.path.abspath(os.path.expanduser(path))
    problem = why_no_file(full_path)
    if problem and not is_pipe(full_path):
        raise ConfigError(f"{named_by} names {path!r}, but {problem}. Fix the path.")
    try:
        return File(full_path, read_text(full_path), is_named=True, override=override)
    except OSError as error:
        raise ConfigError(
            f"{named_by} names {path!r}, which cannot be read: {error.strerror}. Fix that, or name "
            "another file."
        ) from None


def read_text(path: str) -> str:
    """Read and decode a file. Raise `OSError`, or `ConfigError` if it is past a limit."""
    import json

    if is_pipe(path):
        data = _read_pipe(path)
    else:
        with open(path, "rb") as file:
            data = file.read(SIZE_LIMIT + 1)
    if len(data) > SIZE_LIMIT:
        raise ConfigError(f"{path} is over 1 MiB, too large for a .env. Trim it, {OPT_OUT}.")
    encoding = json.detect_encoding(data)  # UTF-8, -16 or -32, with or without a byte order mark
    errors = "surrogateescape" if encoding.startswith("utf-8") else "replace"
    text = io.TextIOWrapper(io.BytesIO(data), encoding, errors).read()
    # DOS ends a file with ^Z, and files that were joined have a byte order mark in the middle.
    return text.rstrip("\x1a").replace("\n\ufeff", "\n")


def _read_pipe(path: str) -> bytes:
    """Read until the writer closes the pipe. A plain `open()` would wait for it for ever."""
    import select

    from mlenv.core.waiting import Deadline, Overdue, wait_until

    data = bytearray()
    descriptor = os.open(path, os.O_RDONLY | os.O_NONBLOCK)
    pipe = select.poll()
    pipe.register(descriptor, select.POLLIN)

    def has_ended(seconds: float) -> bool:
        if not pipe.poll(1000 * seconds):
            return False
        more = os.read(descriptor, SIZE_LIMIT)
        data.extend(more)
        return not more or len(data) > SIZE_LIMIT

    try:
        wait_until(has_ended, Deadline(PIPE_TIME_LIMIT), lambda: f"still reading the pipe {path}")
    except Overdue:
        raise ConfigError(
            f"{path} is a pipe (FIFO), and no program has written and closed it in "
            f"{PIPE_TIME_LIMIT:g} s. Start or unlock the one that serves it."
        ) from None
    finally:
        os.close(descriptor)
    return bytes(data)

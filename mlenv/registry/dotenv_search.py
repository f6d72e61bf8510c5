"""Finding a process's `.env` file."""

from __future__ import annotations

import contextlib
import os
import stat
import sys

from mlenv.core import process
from mlenv.core.fields import DOTENV
from mlenv.errors import PACKAGE
from mlenv.registry.dotenv_file import (
    Dotenv,
    File,
    Unreadable,
    is_pipe,
    read_named,
    read_text,
    why_no_file,
)

# What `mlenv run` and `spawn()` tell their ranks, if they have read a file. Lists are as in PATH.
FOUND_IN = "MLENV_RUN_DOTENV_DIRECTORY"
FOUND_COPY = "MLENV_RUN_DOTENV_COPY"  # of that directory's file, as the launcher has read it
ADDED_FILES = "MLENV_RUN_DOTENV_FILES"
EXPORTED_KEYS = "MLENV_RUN_DOTENV_KEYS"


def is_disabled() -> bool:
    """Tell whether python-dotenv's own switch has turned `.env` off."""
    return os.environ.get("PYTHON_DOTENV_DISABLED", "").lower() in ("1", "true", "t", "yes", "y")


def find_and_read(
    import_directory: str | None, script: str | None, *, takes_pipe: bool = False
) -> Dotenv:
    """Return the files that a process begins with: its own, and those that its launcher added."""
    dotenv = _own_file(import_directory, script, takes_pipe)
    for path in _listed_in(ADDED_FILES):
        text = ""  # the launcher has exported its keys, so only their lines are lost without it
        if not why_no_file(path):
            with contextlib.suppress(OSError):
                text = read_text(path)
        dotenv = dotenv.with_file(File(path, text, is_named=True))
    return dotenv._replace(exported_by_launcher=frozenset(_listed_in(EXPORTED_KEYS)))


def _listed_in(variable: str) -> list[str]:
    text = os.environ.get(variable)
    return text.split(os.pathsep) if text else []


def _own_file(import_directory: str | None, script: str | None, takes_pipe: bool) -> Dotenv:
    """Return the file that MLENV_DOTENV names, or else the first that is found."""
    if is_disabled():
        return Dotenv(searched="PYTHON_DOTENV_DISABLED is set")
    # A program may have left the directory that it began in, as Hydra does.
    starts = [start for start in (process.working_directory(), import_directory) if start]
    named = os.environ.get(DOTENV.variable)
    if named is None:
        return _first_in(_directories(starts, script), takes_pipe)
    path = os.path.expanduser(named.strip())
    if not path:
        return Dotenv(searched=f"{DOTENV.variable} is empty")
    candidates = (os.path.join(start, path) for start in starts)
    path = next(filter(os.path.lexists, candidates), path)
    return Dotenv(read_named(path, DOTENV.variable), searched=f"{DOTENV.variable} names it")


def _directories(starts: list[str], script: str | None) -> list[str]:
    """Return where to look, in order. The script's project comes before an unrelated parent."""
    near = []
    far = []
    for start in dict.fromkeys(starts):
        parents = _upwards(start)
        near += parents if _is_checkout(parents[-1]) else [start]
        far += parents
    beside_script = _directory_of(script or _own_script()) or os.environ.get(FOUND_IN)
    if beside_script:
        near += _upwards(beside_script)
    return list(dict.fromkeys(near + far))


def _upwards(start: str) -> list[str]:
    """Return `start` and its parents, up to the root of a git checkout if there is one."""
    directories = [start]
    while not _is_checkout(directories[-1]):
        parent = os.path.dirname(directories[-1])
        if parent == directories[-1]:
            break
        directories.append(parent)
    return directories


def _is_checkout(directory: str) -> bool:
    return os.path.exists(os.path.join(directory, ".git"))


def _own_script() -> str | None:
    # A child of `multiprocessing` imports the script under the second name.
    for name in ("__main__", "__mp_main__"):
        if path := getattr(sys.modules.get(name), "__file__", None):
            return str(path)
    return None


def _directory_of(script: str | None) -> str | None:
    """Return None for an installed program such as pytest, whose place says nothing of the job."""
    if script is None or script.startswith(PACKAGE) or not os.path.isabs(script):
        return None
    directory = os.path.normpath(script if os.path.isdir(script) else os.path.dirname(script))
    is_library = bool({"site-packages", "dist-packages"} & set(directory.split(os.sep)))
    is_command = directory == os.path.dirname(sys.executable or "")
    return None if is_library or is_command else directory


def _first_in(directories: list[str], takes_pipe: bool) -> Dotenv:
    dotenv = Dotenv(searched=f"looked in {', '.join(directories)}")
    for directory in directories:
        path = os.path.join(directory, ".env")
        if directory == os.environ.get(FOUND_IN):
            with contextlib.suppress(OSError):  # a child may have outlived the job
                text = read_text(os.environ.get(FOUND_COPY, ""))
                return dotenv._replace(own=File(path, text, is_named=False))
        if not os.path.lexists(path) or os.path.isdir(path):  # that is a virtual environment
            continue
        if _is_a_strangers(path):
            dotenv = dotenv._replace(strangers=(*dotenv.strangers, path))
            continue
        problem = None if takes_pipe and is_pipe(path) else why_no_file(path)
        if problem:
            dotenv = _passing_over(dotenv, path, problem)
            continue
        try:
            return dotenv._replace(own=File(path, read_text(path), is_named=False))
        except OSError as error:
            return _passing_over(dotenv, path, str(error.strerror))
    return dotenv


def _passing_over(dotenv: Dotenv, path: str, why: str) -> Dotenv:
    return dotenv._replace(unreadable=(*dotenv.unreadable, Unreadable(path, why)))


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

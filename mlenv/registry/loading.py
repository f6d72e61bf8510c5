"""`load_dotenv()`: the program exports a file itself."""

from __future__ import annotations

import os
from typing import TYPE_CHECKING

from mlenv.core.fields import LAUNCHER, STANDARD_VARIABLES
from mlenv.core.log import debug
from mlenv.core.values import significant
from mlenv.registry import dotenv_search, too_late
from mlenv.registry.current import Current
from mlenv.registry.dotenv_file import File, is_pipe, read_named
from mlenv.registry.exports import why_refused, writes_for
from mlenv.registry.state import state

if TYPE_CHECKING:
    from mlenv.registry.dotenv_syntax import Entry


def load_dotenv(
    path: str | os.PathLike[str] | None = None, *, override: bool = False, missing_ok: bool = False
) -> None:
    """Export every key of a `.env` file now, until `reset()`.

    A launcher's identity and torchrun's endpoint are never replaced.

    Args:
        path: the file, which may be a named pipe. By default, the one that mlenv finds.
        override: whether the file beats the environment.
        missing_ok: whether to do nothing if there is no file at `path`.

    Raises:
        ConfigError: the file cannot be read, or a key cannot have its value or comes too late for
            torch. Nothing is exported then.

    Example:
        env.load_dotenv()  # above the imports that read HF_HOME or OMP_NUM_THREADS
        import torch
    """
    if dotenv_search.is_disabled():
        return
    if path is None:
        file = _own_file(override)
    elif missing_ok and not os.path.lexists(os.path.expanduser(path)):
        file = None
    else:
        file = read_named(os.fspath(path), "load_dotenv()", override=override)
    if file is not None:
        _load(file)


def _own_file(override: bool) -> File | None:
    """Return the process's own file as it is now, but a pipe as it was: it may not serve twice."""
    data = state.data
    own = data.dotenv.own if data.dotenv else None
    if own is None or not is_pipe(own.path):
        dotenv = dotenv_search.find_and_read(data.import_directory, data.script, takes_pipe=True)
        for message in dotenv.warnings():
            state.warn_once(message)
        own = dotenv.own
        if own and data.dotenv is None:
            state.use_dotenv(dotenv)
    return own and File(own.path, own.text, is_named=True, override=override)


def _load(file: File) -> None:
    state.close_dead_session()
    state.dotenv()  # which logs, and so comes before the lock
    with state.lock:
        before = Current()
        now = Current(before.dotenv.with_file(file))
        entries = now.keys.of_file(file).values()
        wanted = [
            entry
            for entry in entries
            if _may_load(entry, now, file.override or _was_exported_unasked(entry.key, before))
        ]
        new, warnings = writes_for(wanted, now)
        state.write(new)
        state.use_dotenv(now.dotenv)
    too_late.note_exported(new)
    debug("load_dotenv() has exported %d of the %d keys of %s", len(new), len(entries), file.path)
    for message in warnings:
        state.warn_once(message)


def _was_exported_unasked(key: str, now: Current) -> bool:
    """Tell whether `init()` or the launcher has exported a key, which yields to a loaded file."""
    if key in now.writes:
        return key in now.data.exports and now.writes[key].entry is not None
    return key in now.dotenv.exported_by_launcher and now.entry_behind(key) is not None


def _may_load(entry: Entry, now: Current, override: bool) -> bool:
    """Tell whether to go on with an entry: to export it, or to raise its error."""
    key = entry.key
    if field := STANDARD_VARIABLES.get(key):
        if state.session is not None or not (entry.problem or significant(key, entry.text)):
            return False
        is_unset = now.environ.text(key) is None
        return field in now.resolution.left_to_dotenv.values and (is_unset or override)
    if entry.text is None and not why_refused(entry):
        return False
    if key in now.environ.texts and not override:
        return False
    if key == LAUNCHER.variable:
        has_effect = now.resolution.forced is not None and not now.resolution.conflict
        return has_effect or not entry.text
    starters = (source.launcher for source in now.resolution.launchers if source.defines_world)
    return not any(key in launcher.table.values() for launcher in starters)

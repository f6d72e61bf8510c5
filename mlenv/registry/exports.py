"""What `init()`, `spawn()` and `mlenv run` put into an environment.

From a named `.env` file that is every unset key, and from a found one only the job's. A key that
tells a process who it is yields to the launcher, and a job on several nodes gets no loopback.
"""

from __future__ import annotations

import os
from collections.abc import Iterable, Mapping
from typing import TYPE_CHECKING

from mlenv.core.fields import (
    DOTENV,
    IDENTITY,
    INIT_METHOD,
    LAUNCHER,
    STANDARD,
    STANDARD_VARIABLES,
    WORLD_SIZE,
    AnyField,
    Field,
)
from mlenv.core.log import debug
from mlenv.core.values import Value, Values, significant
from mlenv.detection.torchrun import Torchrun
from mlenv.errors import ConfigError
from mlenv.registry import dotenv_search, inheritance, too_late
from mlenv.registry.current import Current, current
from mlenv.registry.derived import is_laptop_only, names_loopback
from mlenv.registry.dotenv_file import Dotenv, is_pipe
from mlenv.registry.dotenv_keys import Keys
from mlenv.registry.job_keys import VISIBLE_GPUS, is_job_key
from mlenv.registry.resolution import Resolution
from mlenv.registry.state import state, why_unwritable
from mlenv.registry.warnings import ignoring_loopback
from mlenv.registry.writes import Write

if TYPE_CHECKING:
    from mlenv.registry.dotenv_syntax import Entry

_EMPTY_MEANS_UNSET = ("MLENV_", "TORCH_", "NCCL_", "GLOO_", "OMP_")
_LONGEST = 128 * 1024  # in bytes. Linux starts no program that has a longer variable.


# In this process


def export_dotenv(*, is_before_roll_call: bool) -> None:
    """Export the keys that `is_exported()` accepts, until the session of `init()` ends."""
    now = current()
    entries = now.keys.entries().values()
    wanted = [entry for entry in entries if is_exported(entry, now)]
    if is_before_roll_call:
        wanted = [entry for entry in wanted if not entry.waits_for_roll_call]
    new, warnings = writes_for(wanted, now)
    if new:
        state.export(new)
        too_late.note_exported(new)
        files = now.dotenv.whereabouts()
        debug("init() has exported %d of the %d keys of %s", len(new), len(entries), files)
    for message in warnings:
        state.warn_once(message)


def is_exported(entry: Entry, now: Current) -> bool:
    """Tell whether `init()` goes on with an entry: to export it, or to raise its error."""
    if not _may_be_exported(entry) or not _is_lacking(entry, now.environ.texts):
        return False
    if field := STANDARD_VARIABLES.get(entry.key):
        supplier = now.resolution.supplier(field)
        return supplier is not None and supplier.kind == "dotenv"
    return not _is_launchers_variable(entry.key)


def writes_for(entries: Iterable[Entry], now: Current) -> tuple[dict[str, Write], list[str]]:
    """Return the writes that export `entries`, and a warning for each that would break this job."""
    new = {}
    warnings = []
    for entry in entries:
        value = as_value(entry)
        # `is_laptop_only()` asks this too, but needs the resolution, which may raise.
        if names_loopback(value) and is_laptop_only(value, now.resolution):
            warnings.append(ignoring_loopback(value))
        else:
            new[entry.key] = Write(_checked_text(entry), entry.source, entry)
    too_late.check_in_time(new, now.environ.texts)
    return new, warnings


def export_topology(values: Values, resolution: Resolution) -> None:
    """Export what `init()` has settled, for libraries and children."""
    if values[WORLD_SIZE].get() == 1:
        # Nothing is added for a lone process. But its children must know which numbers are meant.
        state.export(_programs_numbers(resolution))
        return
    if resolution.value(INIT_METHOD) is None:
        values = values.without([INIT_METHOD])  # it is only the default
    state.export_topology(values, resolution.launcher_name())
    names = [value.field.variable for value in values.only(STANDARD)]
    debug("init() has exported %s", ", ".join(names))


def _programs_numbers(resolution: Resolution) -> dict[str, Write]:
    """Return writes that repeat the ranks and sizes which the program has put into `os.environ`."""
    new = {}
    for field in IDENTITY:
        name = field.variable
        is_set = name in os.environ and name not in state.data.writes
        if is_set and resolution.variables.is_changed(name):
            new[name] = Write(os.environ[name], name)
    return new


# In new ranks


def with_shared_keys(environ: Mapping[str, str]) -> dict[str, str]:
    """Return `environ` with the keys that are the same for all ranks that this process starts."""
    now = current()
    for message in now.dotenv.warnings():
        state.warn_once(message)
    shared = {**environ, **_telling_ranks_of(now.dotenv)}
    entries = now.keys.entries()
    for key, entry in entries.items():
        # What was exported for this process's own rank, as from `${RANK}`, is not for theirs.
        if entry.is_per_rank and _may_be_exported(entry) and now.entry_behind(key):
            shared.pop(key, None)
    if entries:
        debug("%s has %d keys", now.dotenv.whereabouts(), len(entries))
    return _with_keys(shared, is_shared=True, takes_loopback=False)


def with_rank_keys(environ: Mapping[str, str], *, on_several_nodes: bool) -> dict[str, str]:
    """Return a new rank's `environ` with the keys that `with_shared_keys()` has left open."""
    return _with_keys(environ, is_shared=False, takes_loopback=not on_several_nodes)


def keys_of_rank(environ: Mapping[str, str]) -> Keys:
    """Return the keys as they stand for a rank that starts with `environ`."""
    return Keys(state.dotenv(), environ, lambda field, _: environ.get(field.variable))


def _with_keys(
    environ: Mapping[str, str], *, is_shared: bool, takes_loopback: bool
) -> dict[str, str]:
    dotenv = state.dotenv()
    result = dict(environ)
    seen: set[str] = set()
    for file in reversed(dotenv.files):  # so that each refers to the keys that win
        entries = keys_of_rank(dict(result)).of_file(file)
        for key, entry in entries.items():
            if key in seen or (is_shared and entry.is_per_rank) or not is_for_ranks(entry, result):
                continue
            if is_left_to_script(entry) or (names_loopback(as_value(entry)) and not takes_loopback):
                continue
            result[key] = _checked_for_new_program(entry)
            if file is dotenv.own:
                _add_to_list(result, dotenv_search.EXPORTED_KEYS, key)
        seen.update(entries)
    return result


def is_for_ranks(entry: Entry, environ: Mapping[str, str]) -> bool:
    """Tell whether a new rank with `environ` still lacks a key that it is to have."""
    if not _may_be_exported(entry) or not _is_lacking(entry, environ):
        return False
    return not _is_launchers_variable(entry.key)


def is_left_to_script(entry: Entry) -> bool:
    """Tell whether a found key refers to a variable that the script may yet set for `init()`."""
    if entry.is_named or not entry.is_incomplete:
        return False
    return entry.key not in VISIBLE_GPUS  # which the launcher reads itself


def _telling_ranks_of(dotenv: Dotenv) -> dict[str, str]:
    """Return the variables by which ranks come to the files that were named."""
    variables = {}
    if dotenv.added:
        variables[dotenv_search.ADDED_FILES] = os.pathsep.join(file.path for file in dotenv.added)
    if dotenv.own and is_pipe(dotenv.own.path):
        variables[DOTENV.variable] = ""  # it can be read only once, and all its keys are exported
    return variables


def _add_to_list(environ: dict[str, str], variable: str, item: str) -> None:
    earlier = environ.get(variable)
    environ[variable] = f"{earlier}{os.pathsep}{item}" if earlier else item


def _checked_for_new_program(entry: Entry) -> str:
    text = _checked_text(entry)
    problem = why_unwritable(entry.key, text)
    if not problem and len(os.fsencode(f"{entry.key}={text}")) >= _LONGEST:
        problem = "is over 128 KiB, with which no program can be started. Shorten it"
    if problem:
        raise ConfigError(f"{entry.key!a} (from {entry.source}) {problem}.")
    return text


# What all exports have in common


def _is_launchers_variable(key: str) -> bool:
    """Tell whether a key would make a process, or its children, take another identity."""
    if key in (LAUNCHER.variable, DOTENV.variable, inheritance.VARIABLE, *Torchrun.also_reads):
        return True
    return any(key in each.markers or key in each.table.values() for each in state.data.launchers)


def why_refused(entry: Entry) -> str:
    """Return why an export of `entry` raises. The script's keys pass as under python-dotenv."""
    return entry.problem if is_job_key(entry.key) else entry.error


def _checked_text(entry: Entry) -> str:
    """Return the text to export, or raise the entry's error."""
    if why_refused(entry) or entry.key in STANDARD_VARIABLES:
        return str(as_value(entry).get())
    return entry.text or ""


def _may_be_exported(entry: Entry) -> bool:
    """Tell whether a key is of a named file or the job's. A found file's LR, say, is only read."""
    return entry.is_named or is_job_key(entry.key)


def _is_lacking(entry: Entry, environ: Mapping[str, str]) -> bool:
    """Tell whether an entry has a value or an error, and its variable has no value."""

    def has_value(text: str | None) -> bool:
        if entry.key in STANDARD_VARIABLES or entry.key.startswith(_EMPTY_MEANS_UNSET):
            return significant(entry.key, text) is not None
        return text is not None  # an empty CUDA_VISIBLE_DEVICES hides all GPUs

    is_meant = has_value(entry.text) or bool(why_refused(entry))
    return is_meant and not has_value(environ.get(entry.key))


def as_value(entry: Entry) -> Value[object]:
    """Return an entry as a value. An error shows the text only of the job's keys."""
    if entry.key in STANDARD_VARIABLES:
        return entry.value(STANDARD_VARIABLES[entry.key])
    field: AnyField = Field(entry.key, entry.key, str, secret=not is_job_key(entry.key))
    return entry.value(field)

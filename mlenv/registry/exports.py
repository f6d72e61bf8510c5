"""What goes from `.env` into the environment, and the topology that `init()` exports.

Every key that is unset is exported, with three exceptions. A key that tells a process who it is
yields to the launcher. Loopback is left out of a job on several nodes. A value that cannot be
trusted is left out too, and is an error only if mlenv or torch would have read it.
"""

from __future__ import annotations

import os
from collections.abc import Iterable, Mapping

from mlenv.core.fields import (
    DOTENV,
    LAUNCHER,
    STANDARD,
    STANDARD_VARIABLES,
    WORLD_SIZE,
    AnyField,
    Field,
)
from mlenv.core.log import debug
from mlenv.core.values import Value, Values, significant
from mlenv.detection.torchrun import MlenvRun, Torchrun
from mlenv.registry import dotenv_file, inheritance
from mlenv.registry.current import Current, current
from mlenv.registry.derived import is_laptop_only, names_loopback
from mlenv.registry.dotenv_file import Dotenv
from mlenv.registry.dotenv_keys import Keys
from mlenv.registry.dotenv_references import Scope
from mlenv.registry.dotenv_syntax import Entry
from mlenv.registry.journal import Texts, Writer
from mlenv.registry.read_on_import import catch_up, check_in_time
from mlenv.registry.resolution import DEFAULT, Resolution
from mlenv.registry.state import state, why_unwritable
from mlenv.registry.warnings import ignoring_loopback

# These three tell variables by how their names begin.
_READ_BY_TORCH = (
    "TORCH_",
    "TORCHINDUCTOR_",
    "TORCHDYNAMO_",
    "PYTORCH_",
    "NCCL_",
    "GLOO_",
    "CUDA_",
    "HIP_",
    "ROCR_",
    "ZE_",
    "OMP_",
    "MKL_",
)
_READ_BY_US_OR_TORCH = ("MLENV_", *_READ_BY_TORCH)
_EMPTY_MEANS_UNSET = ("MLENV_", "TORCH_", "NCCL_", "GLOO_", "OMP_")
_LONGEST = 128 * 1024  # in bytes. Linux starts no program that has a longer variable.


def load_dotenv(path: str | os.PathLike[str] | None = None, *, override: bool = False) -> None:
    """Export the keys of a `.env` file now, as `init()` would, until `reset()`.

    A launcher's identity and torchrun's endpoint are never replaced.

    Args:
        path: the file. By default, the one that mlenv finds.
        override: whether the file beats the environment.

    Raises:
        ConfigError: the file cannot be read, or has a bad value for mlenv or torch. Nothing is
            exported then.

    Example:
        env.load_dotenv()  # above the imports that read HF_HOME or OMP_NUM_THREADS
        import torch
    """
    file = _file_to_load(path, override)
    if file is None:
        return
    state.close_dead_session()
    if path is not None:
        state.dotenv()  # which logs, and so comes before the lock
    with state.lock:
        # Without a path, `file` is the one that the getters would find, so it is not read twice.
        is_first = path is None and state.data.dotenv is None
        earlier = Dotenv() if is_first else state.dotenv()
        dotenv = earlier.with_file(file)
        now = Current(dotenv)
        entries = now.dotenv.of_file(file).values()
        yielding = _exported_unasked(now, earlier)
        wanted = [
            entry
            for entry in entries
            if _may_load(entry, now.resolution, override or entry.key in yielding)
        ]
        texts, warnings = _texts_for(wanted, now.resolution)
        check_in_time(texts, now.texts)
        state.load(dotenv, texts)
    debug("load_dotenv() has exported %d of the %d keys of %s", len(texts), len(entries), file.path)
    for message in (*warnings, *catch_up(texts, now.texts)):
        state.warn_once(message)


def _file_to_load(path: str | os.PathLike[str] | None, override: bool) -> dotenv_file.File | None:
    if dotenv_file.is_disabled():
        return None
    if path is None:
        search = dotenv_file.find(state.data.import_directory)
        for message in search.warnings:
            state.warn_once(message)
        found = search.path
    else:
        found = dotenv_file.require(os.fspath(path), "load_dotenv()")
    if found is None:
        return None
    try:
        return dotenv_file.read(found, override=override)
    except OSError as error:
        raise dotenv_file.unreadable(found, error) from None


def export_dotenv() -> None:
    """Export the keys that are unset, until the session of `init()` ends."""
    now = current()
    reserved = _launchers_variables()

    def is_wanted(entry: Entry) -> bool:
        if field := STANDARD_VARIABLES.get(entry.key):
            supplier = now.resolution.supplier(field)
            return supplier is not None and supplier.kind == "dotenv"
        return entry.key not in reserved and _can_export(entry)

    entries = now.dotenv.entries().values()
    unset = _unset(entries, now.texts)
    texts, warnings = _texts_for(filter(is_wanted, unset), now.resolution)
    if not texts and not warnings:
        return
    check_in_time(texts, now.texts)
    state.export(texts)
    files = now.dotenv.found.whereabouts()
    debug("init() has exported %d of the %d keys of %s", len(texts), len(entries), files)
    for message in (*warnings, *catch_up(texts, now.texts)):
        state.warn_once(message)


def export_topology(values: Values, resolution: Resolution) -> None:
    """Export what `init()` has settled, for libraries and children. A lone process exports none."""
    if values[WORLD_SIZE].get() == 1:
        return
    stated = values.where(lambda value: value.source != DEFAULT)
    state.export_topology(stated, resolution.launcher_name())
    names = [value.field.variable for value in stated.only(STANDARD)]
    debug("init() has exported %s", ", ".join(names))


def with_shared_keys(environ: Mapping[str, str]) -> dict[str, str]:
    """Return `environ` with the keys that are the same for all ranks that this process starts."""
    now = current()
    for message in now.dotenv.found.warnings:
        state.warn_once(message)
    # What this process has exported for its own rank, as from `${RANK}`, is not for theirs.
    shared = dict(environ)
    entries = now.dotenv.entries()
    for key, write in now.data.journal.held(environ).items():
        if write.writer is not Writer.SETTER and key in entries and entries[key].is_per_rank:
            del shared[key]

    if entries:
        debug("%s has %d keys for the ranks", now.dotenv.found.whereabouts(), len(entries))

    def not_known_yet(field: AnyField, or_default: bool) -> None:
        return None

    for entry in _for_ranks(Scope(shared, not_known_yet)):
        if not entry.is_per_rank and not names_loopback(_value_of(entry)):
            shared[entry.key] = _checked_text(entry)
    return shared


def with_rank_keys(environ: Mapping[str, str], *, on_several_nodes: bool) -> dict[str, str]:
    """Return a new rank's `environ` with the keys that `with_shared_keys()` has left open."""

    def ask(field: AnyField, or_default: bool) -> str | None:
        return environ.get(field.variable)

    result = dict(environ)
    for entry in _for_ranks(Scope(environ, ask)):
        if not (on_several_nodes and names_loopback(_value_of(entry))):
            result[entry.key] = _checked_text(entry)
    return result


def why_not_exported(entry: Entry) -> str:
    """Return what keeps a key out of the environment even if it is unset; nothing if nothing."""
    if entry.problem:
        return f"it {entry.problem}"
    if problem := why_unwritable(entry.key, entry.text):
        return f"it {problem}"
    if len(os.fsencode(f"{entry.key}={entry.text}")) >= _LONGEST:
        return "it is over 128 KiB, with which no program could be started"
    return ""


def _for_ranks(scope: Scope) -> list[Entry]:
    """Return the entries that a new rank with the environment of `scope` still lacks."""
    reserved = _launchers_variables()
    entries = _unset(Keys(state.dotenv(), scope).entries().values(), scope.environ)
    return [entry for entry in entries if entry.key not in reserved and _can_export(entry)]


def _launchers_variables() -> set[str]:
    """Return the variables that would make a process, or its children, take another identity."""
    variables = {LAUNCHER.variable, DOTENV.variable, inheritance.VARIABLE, *Torchrun.also_reads}
    for launcher in state.data.launchers:
        variables.update(launcher.markers, launcher.table.values())
    return variables


def _unset(entries: Iterable[Entry], environ: Mapping[str, str]) -> list[Entry]:
    """Return the entries that have a value, and whose variable has none."""

    def has_value(key: str, text: str | None) -> bool:
        if key in STANDARD_VARIABLES or key.startswith(_EMPTY_MEANS_UNSET):
            return significant(key, text) is not None
        return text is not None  # an empty CUDA_VISIBLE_DEVICES hides all GPUs

    return [
        entry
        for entry in entries
        if has_value(entry.key, entry.text) and not has_value(entry.key, environ.get(entry.key))
    ]


def _can_export(entry: Entry) -> bool:
    """Tell whether to go on with an entry: a sound one, or one for torch, to raise its error."""
    return entry.key.startswith(_READ_BY_TORCH) or not why_not_exported(entry)


def _exported_unasked(now: Current, earlier: Dotenv) -> set[str]:
    """Return the keys that `init()` or `mlenv run` has exported, which yield to a named file."""
    is_launched = any(now.texts.get(marker) for marker in MlenvRun.markers)
    writes = now.data.journal.held(now.texts)

    def is_exported(entry: Entry) -> bool:
        if now.texts.get(entry.key) != entry.text:
            return False
        if entry.key in writes:
            return writes[entry.key].writer is Writer.INIT
        return is_launched

    entries = (entry for file in earlier.files for entry in now.dotenv.of_file(file).values())
    return {entry.key for entry in entries if is_exported(entry)}


def _may_load(entry: Entry, resolution: Resolution, override: bool) -> bool:
    """Tell whether `load_dotenv()` goes on with an entry: to export it, or to raise its error."""
    key = entry.key
    if field := STANDARD_VARIABLES.get(key):
        if state.session is not None or significant(key, entry.text) is None:
            return False
        is_unset = significant(key, os.environ.get(key)) is None
        return field in resolution.dotenv.values and (is_unset or override)
    if key in os.environ and not override:
        return False
    if key == LAUNCHER.variable:
        has_effect = resolution.forced is not None and not resolution.conflict
        return has_effect or not entry.text
    starters = (source.launcher for source in resolution.launchers if source.defines_world)
    if any(key in launcher.table.values() for launcher in starters):
        return False
    return not entry.problem or key.startswith(_READ_BY_US_OR_TORCH)


def _value_of(entry: Entry) -> Value[object]:
    """Return an entry as a value. An error shows the text only of our keys and torch's."""
    if entry.key in STANDARD_VARIABLES:
        return entry.value(STANDARD_VARIABLES[entry.key])
    is_secret = not entry.key.startswith(_READ_BY_US_OR_TORCH)
    field: AnyField = Field(entry.key, entry.key, str, secret=is_secret)
    return entry.value(field)


def _checked_text(entry: Entry) -> str:
    """Return the text to export, or raise the entry's error."""
    parsed = _value_of(entry).get()
    return str(parsed) if entry.key in STANDARD_VARIABLES else entry.text


def _texts_for(entries: Iterable[Entry], resolution: Resolution) -> tuple[Texts, list[str]]:
    """Return what to export for `entries`, and a warning for each that would break this job."""
    texts = {}
    warnings = []
    for entry in entries:
        value = _value_of(entry)
        if is_laptop_only(value, resolution):
            warnings.append(ignoring_loopback(value))
        else:
            texts[entry.key] = (_checked_text(entry), entry.source)
    return texts, warnings

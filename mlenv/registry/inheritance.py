"""`MLENV_EXPORTED`: how a child process tells what mlenv wrote from what a launcher set.

The variable holds a JSON list with one note per ancestor that wrote something. A note lists the
values, and the launchers that the ancestor ran under. A child that finds one launcher more was
started anew, and those values are not meant for it.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from mlenv.core.fields import LAUNCHER, NODE, STANDARD_VARIABLES, WORLD
from mlenv.core.values import Environment, Value, Values
from mlenv.detection.base import Source

VARIABLE = "MLENV_EXPORTED"
_TYPES = {"by": str, "under": list, "forced": str, "values": dict, "init": dict}  # of a note's keys


class Note(NamedTuple):
    """What one process, its author, tells its descendants."""

    by: str  # the author's name
    under: Sequence[str]  # the `mark` of each launcher
    forced: str  # the author's MLENV_LAUNCHER
    values: Mapping[str, str]  # the standard variables that the author wrote
    init: Mapping[str, object]  # what the author's `init()` found; empty without one


def mark(source: Source) -> str:
    """Return a text that stands for one start of one rank by one launcher."""
    return f"{source.launcher.name} {source.process_id}"


def new_note(
    author: str,
    environ: Environment,
    found: Sequence[Source],
    values: Mapping[str, str],
    init: Mapping[str, object],
) -> Note:
    under = [mark(source) for source in found if source.process_id]
    return Note(author, under, environ.text(LAUNCHER.variable) or "", values, init)


def encode(notes: Sequence[Note]) -> str:
    import json

    return json.dumps([note._asdict() for note in notes], separators=(",", ":"))


def ancestors_notes(environ: Environment, own_name: str | None) -> list[Note]:
    """Return the notes of other processes, oldest first."""
    text = environ.text(VARIABLE)
    if text is None:
        return []
    import json

    notes = []
    try:
        for item in json.loads(text):
            is_well_formed = all(isinstance(item[key], kind) for key, kind in _TYPES.items())
            if is_well_formed and item["by"] != own_name:
                notes.append(Note(**{key: item[key] for key in _TYPES}))
    except (ValueError, TypeError, KeyError, RecursionError):
        return []  # some launchers mangle quotes; the plain variables then count as they are
    return notes


class Inheritance(NamedTuple):
    """What the ancestors' notes mean for this process."""

    valid: frozenset[str] = frozenset()  # variables that an ancestor wrote, and that still apply
    outdated: frozenset[str] = frozenset()  # those that a newer launcher outranks
    outdated_launchers: tuple[str, ...] = ()  # the marks of those that it outranks too
    # From an ancestor's `init()`:
    launcher: str | None = None
    nodes: Values = Values()
    initialised_pid: object = None  # the ancestor whose live topology this still is


def inherit(environ: Environment, found: Sequence[Source], own_name: str | None) -> Inheritance:
    """Work out what the notes mean for a process under the launchers in `found`."""
    inheritance = Inheritance()
    for note in ancestors_notes(environ, own_name):
        inheritance = _after(note, inheritance, environ, found)
    return inheritance


def _after(
    note: Note, earlier: Inheritance, environ: Environment, found: Sequence[Source]
) -> Inheritance:
    """Return what holds once `note` has followed those that gave `earlier`."""
    # The variables that still have the note's texts. For these, earlier notes no longer count.
    intact = {
        variable
        for variable in STANDARD_VARIABLES
        if variable in note.values and environ.text(variable) == note.values[variable]
    }
    result = Inheritance(
        earlier.valid - intact, earlier.outdated - intact, earlier.outdated_launchers
    )

    newer = [source for source in found if source.process_id and mark(source) not in note.under]
    if newer:
        # They are left over, unless the new launcher has itself set them to the same text.
        set_anew = {value.variable for source in newer for value in source.values}
        return result._replace(
            outdated=result.outdated | (intact - set_anew),
            outdated_launchers=(*result.outdated_launchers, *note.under),
        )
    if note.forced != (environ.text(LAUNCHER.variable) or ""):
        return result  # somebody has chosen another launcher since

    result = result._replace(valid=result.valid | intact)
    if not note.init or not all(field.variable in intact for field in WORLD):
        return result
    nodes = [
        Value(field, field.variable, str(note.init[field.name]), "the parent process")
        for field in NODE
        if note.init.get(field.name) is not None
    ]
    is_unchanged = intact == note.values.keys()
    return result._replace(
        launcher=str(note.init.get("launcher", "env")),
        nodes=Values(*nodes),
        initialised_pid=note.init.get("pid") if is_unchanged else None,
    )

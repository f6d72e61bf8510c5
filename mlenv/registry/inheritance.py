"""`MLENV_EXPORTED`: how a child process tells what mlenv wrote from what a launcher set.

The variable holds a JSON list with one note per ancestor that wrote something. A note lists the
values, and the launchers that the ancestor ran under. A child that finds one launcher more was
started anew, and those values are not meant for it.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from mlenv.core.fields import LAUNCHER, NODE, STANDARD_VARIABLES
from mlenv.core.values import Environment, Value, Values
from mlenv.detection.base import Source

VARIABLE = "MLENV_EXPORTED"
_KINDS = {"by": str, "under": list, "forced": str, "values": dict, "init": dict}


class Note(NamedTuple):
    by: str
    under: Sequence[str]  # the `mark` of each launcher
    forced: str  # the author's MLENV_LAUNCHER
    values: Mapping[str, str]
    init: Mapping[str, object]  # what the author's `init()` found; empty without one


def mark(source: Source) -> str:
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
    if not (text := environ.text(VARIABLE)):
        return []
    import json

    try:
        return [
            Note(*(note[key] for key in _KINDS))
            for note in json.loads(text)
            if all(isinstance(note[key], kind) for key, kind in _KINDS.items())
            and note["by"] != own_name
        ]
    except (ValueError, TypeError, KeyError, RecursionError):
        return []  # some launchers mangle quotes; the plain variables then count as they are


class Inheritance(NamedTuple):
    """What the ancestors' notes mean for this process."""

    valid: frozenset[str] = frozenset()  # variables that an ancestor wrote, and that still apply
    outdated: frozenset[str] = frozenset()  # those that a newer launcher outranks
    outdated_launchers: tuple[str, ...] = ()
    # From an ancestor's `init()`:
    launcher: str | None = None
    nodes: Values = Values()
    initialised_pid: object = None  # the ancestor whose live topology this still is


def inherit(environ: Environment, found: Sequence[Source], own_name: str | None) -> Inheritance:
    inheritance = Inheritance()
    for note in ancestors_notes(environ, own_name):
        inheritance = _after(note, inheritance, environ, found)
    return inheritance


def _after(
    note: Note, earlier: Inheritance, environ: Environment, found: Sequence[Source]
) -> Inheritance:
    written = note.values
    intact = {n for n in STANDARD_VARIABLES if n in written and environ.text(n) == written[n]}
    rest = Inheritance(
        earlier.valid - intact, earlier.outdated - intact, earlier.outdated_launchers
    )
    if newer := [s for s in found if s.process_id and mark(s) not in note.under]:
        rewritten = {value.variable for source in newer for value in source.values}
        return rest._replace(
            outdated=rest.outdated | (intact - rewritten),
            outdated_launchers=(*rest.outdated_launchers, *note.under),
        )
    if note.forced != (environ.text(LAUNCHER.variable) or ""):
        return rest
    if not (note.init and {"RANK", "WORLD_SIZE"} <= intact):
        return rest._replace(valid=rest.valid | intact)
    nodes = [
        Value(field, field.variable, str(note.init[field.name]), "the parent process")
        for field in NODE
        if note.init.get(field.name) is not None
    ]
    return rest._replace(
        valid=rest.valid | intact,
        launcher=str(note.init.get("launcher", "env")),
        nodes=Values(*nodes),
        initialised_pid=note.init.get("pid") if intact == written.keys() else None,
    )

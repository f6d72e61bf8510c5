"""`MLENV_EXPORTED`: the note by which a child process gives the same answers as its parent.

A child has only variables to go by. It cannot see that RANK was meant by its parent, and is not
left over from an image. Nor can it see that RANK is left over from its parent, because a launcher
has started it anew. So a process that writes a standard variable leaves one note, in JSON.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from mlenv.core.fields import LAUNCHER, LOCAL, NODE, RANK, WORLD
from mlenv.core.values import Environment, Value, Values
from mlenv.detection.base import Source
from mlenv.registry.writes import Writes

VARIABLE = "MLENV_EXPORTED"


class Note(NamedTuple):
    """What a process tells its children. A variable is listed with the text that it then had."""

    under: Sequence[str] = []  # the `mark()` of each launcher that it ran under
    forced: str = ""  # its MLENV_LAUNCHER
    meant: Mapping[str, str] = {}  # the standard variables that it, or an ancestor, has written
    outdated: Mapping[str, str] = {}  # variables that describe another world
    outdated_launchers: Sequence[str] = []  # the marks of those that have started only an ancestor
    init: Mapping[str, str] = {}  # what `init()` has found: `launcher`, the node's numbers, `pid`

    def nodes(self) -> Values:
        known = [field for field in NODE if field.name in self.init]
        source = "the parent process"
        return Values(*(Value(each, each.variable, self.init[each.name], source) for each in known))

    def encode(self) -> str:
        import json

        return json.dumps(self._asdict(), separators=(",", ":"))


def mark(source: Source) -> str:
    """Return a text that stands for one start of one rank by one launcher."""
    return f"{source.launcher.name} {source.process_id}"


def marks(found: Sequence[Source]) -> list[str]:
    return [mark(source) for source in found if source.process_id]


def read_note(environ: Environment) -> Note:
    """Return the parent's note, less what a change to the variables has overtaken."""
    note = _decode(environ.text(VARIABLE))

    def unchanged(texts: Mapping[str, str]) -> dict[str, str]:
        return {name: text for name, text in texts.items() if environ.text(name) == text}

    meant = unchanged(note.meant)
    init = dict(note.init)
    if meant != note.meant:
        init.pop("pid", None)  # this process is no mere helper of that rank
    if not all(field.variable in meant for field in WORLD):
        init = {}
    return note._replace(meant=meant, outdated=unchanged(note.outdated), init=init)


def _decode(text: str | None) -> Note:
    """Return an empty note for a mangled one, as some launchers make of quotes."""
    if text is None:
        return Note()
    import json

    try:
        note = Note(**json.loads(text))
    except (ValueError, TypeError, RecursionError):
        return Note()
    is_well_formed = all(type(part) is type(kind) for part, kind in zip(note, Note(), strict=True))
    return note if is_well_formed else Note()


def applied(note: Note, environ: Environment, found: Sequence[Source]) -> Note:
    """Return what a parent's note means for a process under the launchers in `found`."""
    newer = [source for source in found if source.process_id and mark(source) not in note.under]
    if newer:
        # The parent's variables are left over, unless a new launcher has set the same text.
        set_anew = {value.variable for source in newer for value in source.values}
        inherited = {**note.outdated, **note.meant}
        return Note(
            outdated={name: text for name, text in inherited.items() if name not in set_anew},
            outdated_launchers=[*note.outdated_launchers, *note.under],
        )
    if note.forced != (environ.text(LAUNCHER.variable) or ""):  # somebody has chosen another
        return note._replace(meant={}, init={})
    return note


def passed_on(
    parents: Note,
    environ: Environment,
    found: Sequence[Source],
    written: Writes,
    init: Mapping[str, str],
) -> Note:
    """Return the note of a process that has `written` standard variables into `environ`."""
    outdated = {**parents.outdated, **_displaced(found, written)}
    return Note(
        under=marks(found),
        forced=environ.text(LAUNCHER.variable) or "",
        meant={**parents.meant, **{name: write.text for name, write in written.items()}},
        outdated={name: text for name, text in outdated.items() if name not in written},
        outdated_launchers=list(parents.outdated_launchers),
        init=init or parents.init,
    )


def _displaced(found: Sequence[Source], written: Writes) -> dict[str, str]:
    """Return the local and node numbers that came with a RANK or WORLD_SIZE that is overwritten."""
    for field in WORLD:
        write = written.get(field.variable)
        if write is None or write.before.get(field.variable, "") in ("", write.text):
            continue
        return {
            value.variable: value.text
            for source in found
            if source.launcher.table.get(RANK) == RANK.variable
            for value in source.values.only((*LOCAL, *NODE))
            if write.before.get(value.variable) == value.text
        }
    return {}

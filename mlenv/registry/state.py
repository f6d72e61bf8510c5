"""The registry's mutable state, and its only code that writes to `os.environ`."""

from __future__ import annotations

import os
import threading
from collections.abc import Collection, Mapping, Sequence
from typing import TYPE_CHECKING, NamedTuple

from mlenv import detection
from mlenv.core import process
from mlenv.core.fields import LOCAL, NODE, STANDARD_VARIABLES, WORLD
from mlenv.core.log import debug
from mlenv.core.values import Environment, Values
from mlenv.detection.base import Launcher
from mlenv.errors import ConfigError, warn
from mlenv.registry import dotenv_file, inheritance
from mlenv.registry.dotenv_file import Dotenv
from mlenv.registry.journal import Journal, Texts, Write, Writer
from mlenv.registry.torch_bridge import BaseSession, Group, default_group

if TYPE_CHECKING:
    from mlenv.registry.declaration import AnyDeclaration


class Data(NamedTuple):
    """What the values depend on, beside `os.environ` and torch.

    A change replaces the whole record, so a cache need only check that it still has the same one.
    """

    journal: Journal = Journal()
    # What `init()` has found, and has no variable to export to:
    exported_nodes: Values = Values()
    exported_launcher: str | None = None
    # LOCAL_RANK and LOCAL_WORLD_SIZE as they stood when a setter first replaced rank or world size.
    locals_at_assignment: Mapping[str, str | None] = {}
    dotenv: Dotenv | None = None  # None until it is first needed
    import_directory: str | None = None
    # In a rank that mlenv forked, the system reports the environment of an ancestor.
    startup_environment: Environment | None = None
    import_environment: Environment = Environment({})  # stands in where the system reports none
    registered: tuple[Launcher, ...] = ()
    # Alone of these it is changed in place. No other value depends on it, so caches can stay.
    declared: dict[str, AnyDeclaration] = {}  # noqa: RUF012

    @property
    def launchers(self) -> Sequence[Launcher]:
        return detection.in_order(self.registered)

    def without_exports(self) -> Data:
        return self._replace(
            journal=self.journal.without_exports(), exported_nodes=Values(), exported_launcher=None
        )


class Snapshot(NamedTuple):
    """The state and `os.environ` at one moment."""

    data: Data
    environ: Environment


class Parent(NamedTuple):
    """What a fork copied from the parent process, and only the parent may use."""

    session: BaseSession | None = None
    group: Group | None = None
    world: tuple[str | None, ...] = ()  # `world_variables()` at the fork


class State:
    """All that the registry remembers. A process has one, `state`, and its lock guards changes.

    Nothing is logged while the lock is held: a handler has locks of its own, and may call a getter.
    """

    def __init__(self) -> None:
        self.lock = threading.RLock()
        self.name = _new_name()
        self.data = Data(
            import_directory=process.working_directory(),
            import_environment=process.environment(),
            declared={},
        )
        self.session: BaseSession | None = None
        self.parent = Parent()
        self._copied_by_fork: list[Parent] = []  # destructors would wait for the parent's threads
        self._warned: set[str] = set()

    def commit(self, data: Data) -> None:
        """Take `data`, and bring this process's note to its children up to date."""
        self.data = data
        environ = process.environment()
        notes = inheritance.ancestors_notes(environ, self.name)
        written = data.journal.held(environ.texts)
        values = {name: written[name].text for name in STANDARD_VARIABLES if name in written}
        if values:
            found = detection.detect(data.launchers, environ)
            notes.append(inheritance.new_note(self.name, environ, found, values, _from_init(data)))
        _change_environ({inheritance.VARIABLE: inheritance.encode(notes) if notes else None})

    def _write(self, data: Data, texts: Texts, writer: Writer) -> None:
        """Write all of `texts` to `os.environ`, or none, and commit `data` with them noted."""
        for variable, (text, source) in texts.items():
            if problem := why_unwritable(variable, text):
                raise ConfigError(f"{variable!a} (from {source}) {problem}.")
        journal = data.journal.with_writes(texts, writer, os.environ)
        _change_environ({variable: text for variable, (text, _) in texts.items()})
        self.commit(data._replace(journal=journal))

    # Going back

    def snapshot(self) -> Snapshot:
        with self.lock:
            return Snapshot(self.data, process.environment())

    def restore(self, snapshot: Snapshot, variables: Collection[str]) -> None:
        """Go back to `snapshot`. Of `os.environ`, only `variables` are put back."""
        with self.lock:
            _change_environ({name: snapshot.environ.texts.get(name) for name in variables})
            self.data = snapshot.data

    def reset(self) -> None:
        """Undo every write, and forget the `.env` file."""
        with self.lock:
            _change_environ(self.data.journal.undoing(os.environ))
            self._warned = set()
            self.commit(self.data._replace(journal=Journal(), locals_at_assignment={}, dotenv=None))

    # Setters, `.env` and registrations

    def assign(self, texts: Texts) -> None:
        """Write `texts` for a setter."""
        with self.lock:
            data = self.data
            assigned = self.assignments()
            is_standard = all(variable in STANDARD_VARIABLES for variable in texts)
            if is_standard and not any(field.variable in assigned for field in WORLD):
                local = {field.variable: os.environ.get(field.variable) for field in LOCAL}
                data = data._replace(locals_at_assignment=local)
            self._write(data, texts, Writer.SETTER)

    def assignments(self) -> dict[str, Write]:
        """Return the setters' writes that still hold."""
        return self.data.journal.without_exports().held(os.environ, Writer.SETTER)

    def load(self, dotenv: Dotenv, texts: Texts) -> None:
        """Take `dotenv` for the file, and write `texts` from it."""
        with self.lock:
            self._write(self.data._replace(dotenv=dotenv), texts, Writer.LOAD_DOTENV)

    def dotenv(self) -> Dotenv:
        """Return the `.env` file, which the first call looks for."""
        with self.lock:
            if self.data.dotenv is not None:
                return self.data.dotenv
            dotenv = dotenv_file.find_and_read(self.data.import_directory)
            self.data = self.data._replace(dotenv=dotenv)
        if dotenv.files:
            debug("read %s", dotenv.whereabouts())
        else:
            debug("found no .env: %s", dotenv.searched)
        return dotenv

    def register(self, launcher: Launcher) -> None:
        with self.lock:
            self.data = self.data._replace(registered=(launcher, *self.data.registered))

    def declare(self, declaration: AnyDeclaration) -> None:
        with self.lock:
            self.data.declared[declaration.name] = declaration

    def warn_once(self, message: str) -> None:
        if message not in self._warned:
            self._warned.add(message)
            warn(message)

    # The session

    def export(self, texts: Texts) -> None:
        """Write `texts` for `init()`, until `take_back_exports()`."""
        with self.lock:
            self._write(self.data, texts, Writer.INIT)

    def export_topology(self, values: Values, launcher: str) -> None:
        """Export the standard variables among `values`, and remember the rest."""
        standard = values.only(STANDARD_VARIABLES.values())
        texts = {value.field.variable: (str(value.get()), value.source) for value in standard}
        with self.lock:
            data = self.data._replace(exported_nodes=values.only(NODE), exported_launcher=launcher)
            self._write(data, texts, Writer.INIT)

    def take_back_exports(self) -> None:
        with self.lock:
            changes = self.data.journal.undoing(os.environ, Writer.INIT)
            _change_environ(changes)
            self.commit(self.data.without_exports())
        if changes:
            debug("took back the %d variables that init() had exported", len(changes))

    def end_session(self, session: BaseSession) -> bool:
        """Return whether `session` was still the open one, so that only one caller closes it."""
        with self.lock:
            if self.session is not session:
                return False
            self.session = None
            return True

    def close_dead_session(self) -> None:
        """Tidy up after an `init()` whose group somebody else has destroyed."""
        session = self.session
        if session is not None and not session.is_live():
            session.close()

    # New processes

    def start_afresh(self, changes: Mapping[str, str | None], import_directory: str | None) -> None:
        """Become as good as a process that has just started, with `changes` to its environment."""
        with self.lock:
            _change_environ(changes)
            self._warned = set()
            self.data = Data(
                import_directory=import_directory,
                startup_environment=process.environment(),
                registered=self.data.registered,
                declared=dict(self.data.declared),
            )

    def forget_parent(self) -> None:
        """Stop counting as a rank's child. The copy of its group still must not be used."""
        self.parent = Parent(group=self.parent.group)

    def after_fork(self) -> None:
        """Become the child, for which the parent's writes are merely inherited variables."""
        group = default_group()
        if group is not None and group is not self.parent.group:
            self.parent = self.parent._replace(group=group, world=world_variables())
        if self.session is not None:
            self.parent = self.parent._replace(session=self.session)
        self._copied_by_fork.append(self.parent)
        self.lock = threading.RLock()
        self.name = _new_name()
        self.session = None
        self.data = self.data.without_exports()._replace(journal=Journal(), locals_at_assignment={})


def _new_name() -> str:
    """Return a name by which a process knows its own note in MLENV_EXPORTED."""
    return os.urandom(6).hex()


def _from_init(data: Data) -> dict[str, object]:
    """Return what a child should know of `init()` beside the standard variables."""
    if data.exported_launcher is None:
        return {}
    nodes = {value.field.name: value.get() for value in data.exported_nodes}
    return {**nodes, "launcher": data.exported_launcher, "pid": os.getpid()}


def why_unwritable(variable: str, text: str) -> str | None:
    """Return why `os.environ` would refuse this, as the second half of a sentence."""
    if "\0" in variable + text or "=" in variable:
        return "cannot be an environment variable. Remove it"
    try:
        os.fsencode(variable + text)
    except UnicodeEncodeError as error:
        return (
            f"has characters that this locale's encoding, {error.encoding}, lacks. "
            "Set LC_ALL=C.UTF-8 or PYTHONUTF8=1"
        )
    return None


def _change_environ(changes: Mapping[str, str | None]) -> None:
    """Set each variable to its text, or unset it for None."""
    for variable, text in changes.items():
        if text is None:
            os.environ.pop(variable, None)
        else:
            os.environ[variable] = text


def world_variables() -> tuple[str | None, ...]:
    """Return the texts of RANK and WORLD_SIZE."""
    return tuple(os.environ.get(field.variable) for field in WORLD)


def usable_group() -> Group | None:
    """Return the default group, unless it is only the copy that a fork left."""
    group = default_group()
    return None if group is state.parent.group else group


def startup_environment() -> Environment:
    """Return the variables that this process, or this forked rank, has started with."""
    return state.data.startup_environment or process.startup_environment()


state = State()
if hasattr(os, "register_at_fork"):  # Windows has no fork
    # The fork waits for another thread's change, so that the child gets all of it or none.
    os.register_at_fork(
        before=lambda: state.lock.acquire(),
        after_in_parent=lambda: state.lock.release(),
        after_in_child=state.after_fork,
    )

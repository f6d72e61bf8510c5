"""The registry's mutable state, and its only code that writes to `os.environ`."""

from __future__ import annotations

import os
import threading
from collections.abc import Collection, Mapping, Sequence
from typing import TYPE_CHECKING, NamedTuple

from mlenv import detection
from mlenv.core import process, secrets
from mlenv.core.fields import STANDARD_VARIABLES, WORLD
from mlenv.core.log import debug
from mlenv.core.values import Environment, Values
from mlenv.detection.base import Launcher
from mlenv.detection.torchrun import Torchrun
from mlenv.errors import ConfigError, warn
from mlenv.registry import dotenv_search, inheritance
from mlenv.registry.dotenv_file import Dotenv
from mlenv.registry.torch_bridge import BaseSession, Group, default_group
from mlenv.registry.writes import Write, Writes, held, undoing, with_new

if TYPE_CHECKING:
    from mlenv.registry.declaration import AnyDeclaration


class Data(NamedTuple):
    """What the values depend on, beside `os.environ` and torch.

    A change replaces the whole record, so a cache need only check that it still has the same one.
    """

    at_start: Environment  # the variables that the process has inherited
    import_directory: str | None
    # These two are changed in place. No other value depends on them, so caches can stay.
    declared: dict[str, AnyDeclaration]
    secret_names: set[str]

    writes: Mapping[str, Write] = {}  # by setters and `load_dotenv()`, until `reset()`
    exports: Mapping[str, Write] = {}  # by `init()`, on top of those, until `shutdown()`
    # What `init()` has found for several ranks, and has no variable to export to:
    nodes: Values = Values()
    launcher_name: str | None = None

    dotenv: Dotenv | None = None  # None until it is first needed
    script: str | None = None  # beside which to look for `.env`, if it is not this process's own
    registered: tuple[Launcher, ...] = ()

    @property
    def launchers(self) -> Sequence[Launcher]:
        return detection.in_order(self.registered)

    def holding(self, environ: Environment) -> dict[str, Write]:
        """Return the writes and exports that `environ` still shows."""
        return held(self.writes, environ.texts) | held(self.exports, environ.texts)

    def without_exports(self) -> Data:
        return self._replace(exports={}, nodes=Values(), launcher_name=None)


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
        self.data = Data(_starting_environment(), process.working_directory(), {}, set())
        self.session: BaseSession | None = None
        self.parent = Parent()
        self._copied_by_fork: list[Parent] = []  # destructors would wait for the parent's threads
        self._warned: set[str] = set()

    # Writing

    def write(self, new: Writes) -> None:
        """Write all of `new` to `os.environ`, or none, until `reset()`."""
        _check_writable(new)
        with self.lock:
            # Such a write outlasts the session, and so takes the place of an export.
            replaced = {name: each for name, each in self.data.exports.items() if name in new}
            kept = {name: each for name, each in self.data.exports.items() if name not in new}
            before = process.environment().changed(undoing(replaced, os.environ))
            writes = with_new(self.data.writes, new, before.texts)
            _change_environ({name: write.text for name, write in new.items()})
            self.commit(self.data._replace(writes=writes, exports=kept))

    def export(self, new: Writes) -> None:
        """Write all of `new` for `init()`, or none, until `take_back_exports()`."""
        _check_writable(new)
        with self.lock:
            exports = with_new(self.data.exports, new, process.environment().texts)
            _change_environ({name: write.text for name, write in new.items()})
            self.commit(self.data._replace(exports=exports))

    def commit(self, data: Data) -> None:
        """Take `data`, and bring this process's note to its children up to date."""
        writes = dict(data.writes)
        if own_note := writes.pop(inheritance.VARIABLE, None):
            _change_environ(undoing({inheritance.VARIABLE: own_note}, os.environ))
        environ = process.environment()
        if note := _note_for_children(data, environ):
            writes[inheritance.VARIABLE] = Write(note, "mlenv", before=environ.texts)
            os.environ[inheritance.VARIABLE] = note
        self.data = data._replace(writes=writes)

    def assignments(self) -> dict[str, Write]:
        """Return the setters' writes that still hold."""
        writes = held(self.data.writes, os.environ)
        return {name: write for name, write in writes.items() if write.entry is None}

    # Going back

    def take_back_exports(self) -> None:
        with self.lock:
            changes = undoing(self.data.exports, os.environ)
            _change_environ(changes)
            self.commit(self.data.without_exports())
        if changes:
            debug("took back the %d variables that init() had exported", len(changes))

    def reset(self) -> None:
        """Undo every write, and forget the `.env` file."""
        with self.lock:
            _change_environ(undoing(self.data.writes, os.environ))
            self._warned = set()
            self.data = self.data._replace(writes={}, dotenv=None)

    def snapshot(self) -> Snapshot:
        with self.lock:
            return Snapshot(self.data, process.environment())

    def restore(self, snapshot: Snapshot, variables: Collection[str]) -> None:
        """Go back to `snapshot`. Of `os.environ`, only `variables` are put back."""
        with self.lock:
            _change_environ({name: snapshot.environ.texts.get(name) for name in variables})
            self.data = snapshot.data

    # `.env`, registrations and warnings

    def dotenv(self) -> Dotenv:
        """Return the `.env` files. The first call looks for the process's own."""
        with self.lock:
            if self.data.dotenv is not None:
                return self.data.dotenv
            dotenv = dotenv_search.find_and_read(self.data.import_directory, self.data.script)
            self.use_dotenv(dotenv)
        debug("read %s" if dotenv.files else ".env: %s", dotenv.whereabouts())
        return dotenv

    def use_dotenv(self, dotenv: Dotenv) -> None:
        with self.lock:
            self.data = self.data._replace(dotenv=dotenv)

    def act_for(self, script: str) -> None:
        """Look for `.env` as `script` would, which this process starts or describes."""
        with self.lock:
            self.data = self.data._replace(script=os.path.abspath(script))

    def register(self, launcher: Launcher) -> None:
        with self.lock:
            self.data = self.data._replace(registered=(launcher, *self.data.registered))

    def warn_once(self, message: str) -> None:
        if message not in self._warned:
            self._warned.add(message)
            warn(message)

    # The session

    def export_topology(self, values: Values, launcher_name: str) -> None:
        """Export the standard variables among `values`, and remember the rest."""
        standard = values.only(STANDARD_VARIABLES.values())
        with self.lock:
            nodes = values.without(STANDARD_VARIABLES.values())
            self.data = self.data._replace(nodes=nodes, launcher_name=launcher_name)
            self.export({v.field.variable: Write(str(v.get()), v.source) for v in standard})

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
                process.environment(),
                import_directory,
                dict(self.data.declared),
                set(self.data.secret_names),
                registered=self.data.registered,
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
        self.session = None
        self.data = self.data.without_exports()._replace(writes={})


def _starting_environment() -> Environment:
    """Return the variables that the process has inherited, as nearly as can be told."""
    environ = process.startup_environment()
    if environ.texts:
        return environ
    # Only Linux tells. Elsewhere the program may have overwritten torchrun's by now.
    environ = process.environment()
    copies = {name: environ.text(copy) for name, copy in Torchrun.copies.items()}
    return environ.changed({name: text for name, text in copies.items() if text})


def _note_for_children(data: Data, environ: Environment) -> str | None:
    """Return this process's note, if it needs one. `environ` has its parent's."""
    holding = data.holding(environ)
    written = {name: holding[name] for name in STANDARD_VARIABLES if name in holding}
    if not written:
        return None
    init = {}
    if data.launcher_name is not None:
        init = {value.field.name: str(value.get()) for value in data.nodes}
        init |= {"launcher": data.launcher_name, "pid": str(os.getpid())}
    found = detection.detect(data.launchers, environ)
    parents = inheritance.applied(inheritance.read_note(environ), environ, found)
    return inheritance.passed_on(parents, environ, found, written, init).encode()


def _check_writable(new: Writes) -> None:
    for variable, write in new.items():
        if problem := why_unwritable(variable, write.text):
            raise ConfigError(f"{variable!a} (from {write.source}) {problem}.")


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


state = State()
secrets.secret_names = lambda: state.data.secret_names
if hasattr(os, "register_at_fork"):  # Windows has no fork
    # The fork waits for another thread's change, so that the child gets all of it or none.
    os.register_at_fork(
        before=lambda: state.lock.acquire(),
        after_in_parent=lambda: state.lock.release(),
        after_in_child=state.after_fork,
    )

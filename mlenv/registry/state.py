"""The registry's mutable state, and its only code that writes to `os.environ`."""

from __future__ import annotations

import contextlib
import os
import threading
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, NamedTuple

from mlenv import detection
from mlenv.core import process
from mlenv.core.fields import LOCAL, NODE, STANDARD_VARIABLES, WORLD
from mlenv.core.values import Environment, Values
from mlenv.detection.base import Launcher
from mlenv.errors import ConfigError, warn
from mlenv.registry import dotenv_file, inheritance
from mlenv.registry.dotenv_file import Dotenv
from mlenv.registry.journal import Texts, Write, held
from mlenv.registry.torch_bridge import BaseSession, Group, default_group

if TYPE_CHECKING:
    from mlenv.registry.declaration import AnyDeclaration


class Data(NamedTuple):
    """What the values depend on, beside `os.environ` and torch. A change replaces the record."""

    writes: Mapping[str, Write] = {}  # by setters and `load_dotenv()`
    exports: Mapping[str, Write] = {}  # by `init()`
    exported_nodes: Values = Values()  # node fields have no variable to export
    exported_launcher: str | None = None
    # The local variables as they stood when a setter first replaced rank or world size.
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
        return self._replace(exports={}, exported_nodes=Values(), exported_launcher=None)


class Snapshot(NamedTuple):
    data: Data
    environ: Environment

    def reverted(self, variables: Collection[str], earlier: Snapshot, *, fully: bool) -> Snapshot:
        """Return this with `variables` as they were `earlier`, and if `fully`, `.env` as well."""
        data, old = self.data, earlier.data
        writes = {name: write for name, write in data.writes.items() if name not in variables}
        writes |= {name: write for name, write in old.writes.items() if name in variables}
        # An `init()` may outlive the block that it was called in.
        exports = {name: write for name, write in data.exports.items() if name not in variables}
        data = data._replace(writes=writes, exports=exports)
        if fully:
            data = data._replace(dotenv=old.dotenv, locals_at_assignment=old.locals_at_assignment)
        texts = {name: earlier.environ.texts.get(name) for name in variables}
        return Snapshot(data, self.environ.changed(texts))


class _Scope:
    def __init__(self, before: Snapshot, assigned: Collection[str]) -> None:
        self.before = before
        self.assigned = assigned


class Parent(NamedTuple):
    """What a fork copied from the parent process, and only the parent may use."""

    session: BaseSession | None = None
    group: Group | None = None
    world: tuple[str | None, ...] = ()  # `world_variables()` at the fork


class State:
    def __init__(self) -> None:
        self.lock = threading.RLock()
        self.name = os.urandom(6).hex()  # of this process, in MLENV_EXPORTED
        self.data = Data(
            import_directory=process.working_directory(),
            import_environment=process.environment(),
            declared={},
        )
        self.session: BaseSession | None = None
        self.parent = Parent()
        self.end_times: dict[str, tuple[float, float | None]] = {}  # by job: when to ask, answer
        self._copied_by_fork: list[Parent] = []  # destructors would wait for the parent's threads
        self._scopes: list[_Scope] = []
        self._warned: set[str] = set()

    # Snapshots

    def snapshot(self) -> Snapshot:
        with self.lock:
            return Snapshot(self.data, process.environment())

    def restore(self, snapshot: Snapshot, variables: Collection[str]) -> None:
        """Go back to `snapshot`. Of `os.environ`, only `variables` are put back."""
        with self.lock:
            for variable in variables:
                _put(variable, snapshot.environ.texts.get(variable))
            self.data = snapshot.data

    @contextlib.contextmanager
    def scope(self, assigned: Collection[str], *, fully: bool) -> Iterator[None]:
        """Put back `assigned` after a block; if `fully`, the standard variables and all writes."""
        with self.lock:
            scope = _Scope(self.snapshot(), assigned)
            self._scopes.append(scope)
        try:
            yield
        finally:
            with self.lock:
                self._leave(scope, fully)

    def _leave(self, scope: _Scope, fully: bool) -> None:
        variables = set(scope.assigned)
        if fully:
            writes, earlier = held(self.data.writes, os.environ), scope.before.data.writes
            variables |= {
                *STANDARD_VARIABLES,
                *(n for n in writes if writes[n] is not earlier.get(n)),
            }
        # Blocks in threads or tasks need not nest. One that began later and is still open must not
        # bring back this block's values, and takes over the variables that it has assigned too.
        for later in self._scopes[self._scopes.index(scope) + 1 :]:
            later.before = later.before.reverted(variables, scope.before, fully=fully)
            variables -= set(later.assigned)
        self._scopes.remove(scope)
        self.restore(self.snapshot().reverted(variables, scope.before, fully=fully), variables)
        self._commit(self.data)

    def reset(self) -> None:
        with self.lock:
            _undo(self.data.writes)
            self._warned, self.end_times = set(), {}
            self._commit(self.data._replace(writes={}, locals_at_assignment={}, dotenv=None))

    # Setters, `.env` and registrations

    def assign(self, texts: Texts) -> None:
        with self.lock:
            data, assigned = self.data, self.assignments()
            is_standard = texts.keys() <= STANDARD_VARIABLES.keys()
            if is_standard and not any(field.variable in assigned for field in WORLD):
                local = {field.variable: os.environ.get(field.variable) for field in LOCAL}
                data = data._replace(locals_at_assignment=local)
            self._write(data, texts, True)

    def assignments(self) -> dict[str, Write]:
        writes = held(self.data.writes, os.environ)
        return {name: write for name, write in writes.items() if write.is_assignment}

    def load(self, dotenv: Dotenv, texts: Texts) -> None:
        """Take `dotenv` for the file, and write `texts` from it."""
        with self.lock:
            self._write(self.data._replace(dotenv=dotenv), texts, False)

    def dotenv(self) -> Dotenv:
        """Return the `.env` file, which the first call looks for."""
        with self.lock:
            dotenv = self.data.dotenv
            if dotenv is None:
                dotenv = dotenv_file.find_and_read(self.data.import_directory)
                self.data = self.data._replace(dotenv=dotenv)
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
        with self.lock:
            self._commit(self.data._replace(exports=_written(self.data.exports, texts, False)))

    def export_topology(self, values: Values, launcher: str) -> None:
        standard = values.only(STANDARD_VARIABLES.values())
        with self.lock:
            self.data = self.data._replace(
                exported_nodes=values.only(NODE), exported_launcher=launcher
            )
            self.export({v.field.variable: (str(v.get()), v.source) for v in standard})

    def take_back_exports(self) -> None:
        with self.lock:
            _undo(self.data.exports)
            self._commit(self.data.without_exports())

    def end_session(self, session: BaseSession) -> bool:
        """Return whether `session` was still the open one, so that only one caller closes it."""
        with self.lock:
            is_open = self.session is session
            self.session = None if is_open else self.session
            return is_open

    def close_dead_session(self) -> None:
        """Tidy up after an `init()` whose group somebody else has destroyed."""
        if (session := self.session) is not None and not session.is_live():
            session.close()

    # New processes

    def start_afresh(self, changes: Mapping[str, str | None], import_directory: str | None) -> None:
        """Become as good as a process that has just started, with `changes` to its environment."""
        with self.lock:
            for variable, text in changes.items():
                _put(variable, text)
            self._warned, self.end_times = set(), {}
            self.data = Data(
                import_directory=import_directory,
                startup_environment=process.environment(),
                registered=self.data.registered,
                declared=dict(self.data.declared),
            )

    def forget_parent(self) -> None:
        self.parent = Parent(group=self.parent.group)

    def after_fork(self) -> None:
        """What the parent assigned and exported is merely inherited in the child."""
        parent, group = self.parent, default_group()
        if group is not None and group is not parent.group:
            parent = parent._replace(group=group, world=world_variables())
        self.parent = parent._replace(session=self.session or parent.session)
        self._copied_by_fork.append(self.parent)
        self.lock, self.name, self.session = threading.RLock(), os.urandom(6).hex(), None
        self.data = self.data.without_exports()._replace(writes={}, locals_at_assignment={})

    def _write(self, data: Data, texts: Texts, is_assignment: bool) -> None:
        # A write ends `init()`'s export of that variable, and is undone to what came before both.
        replaced = {n: w for n, w in held(data.exports, os.environ).items() if n in texts}
        exports = {name: write for name, write in data.exports.items() if name not in replaced}
        writes = _written({**data.writes, **replaced}, texts, is_assignment)
        self._commit(data._replace(writes=writes, exports=exports))

    def _commit(self, data: Data) -> None:
        """Take `data`, and bring this process's note to its children up to date."""
        self.data = data
        environ = process.environment()
        notes = inheritance.ancestors_notes(environ, self.name)
        written = held(data.writes, environ.texts) | held(data.exports, environ.texts)
        if values := {name: written[name].text for name in STANDARD_VARIABLES if name in written}:
            init: dict[str, object] = {}
            if data.exported_launcher is not None:
                init = {value.field.name: value.get() for value in data.exported_nodes}
                init |= {"launcher": data.exported_launcher, "pid": os.getpid()}
            found = detection.detect(data.launchers, environ)
            notes.append(inheritance.new_note(self.name, environ, found, values, init))
        _put(inheritance.VARIABLE, inheritance.encode(notes) if notes else None)


def _written(writes: Mapping[str, Write], texts: Texts, is_assignment: bool) -> dict[str, Write]:
    """Write all of `texts` to `os.environ`, or none. Return `writes` with these added."""
    for variable, (text, source) in texts.items():
        if problem := why_unwritable(variable, text):
            raise ConfigError(f"{variable!a} (from {source}) {problem}.")
    earlier, result = held(writes, os.environ), dict(writes)
    for variable, (text, source) in texts.items():
        previous = earlier[variable].previous if variable in earlier else os.environ.get(variable)
        os.environ[variable] = text
        result[variable] = Write(text, previous, source, is_assignment)
    return result


def why_unwritable(variable: str, text: str) -> str | None:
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


def _undo(writes: Mapping[str, Write]) -> None:
    for variable, write in held(writes, os.environ).items():
        _put(variable, write.previous)


def _put(variable: str, text: str | None) -> None:
    if text is None:
        os.environ.pop(variable, None)
    else:
        os.environ[variable] = text


def world_variables() -> tuple[str | None, ...]:
    return tuple(os.environ.get(field.variable) for field in WORLD)


def usable_group() -> Group | None:
    """Return the default group, unless it is only the copy that a fork left."""
    group = default_group()
    return None if group is state.parent.group else group


def startup_environment() -> Environment:
    return state.data.startup_environment or process.startup_environment()


state = State()
if hasattr(os, "register_at_fork"):
    # The fork waits for another thread's change, so that the child gets all of it or none.
    os.register_at_fork(
        before=lambda: state.lock.acquire(),
        after_in_parent=lambda: state.lock.release(),
        after_in_child=state.after_fork,
    )

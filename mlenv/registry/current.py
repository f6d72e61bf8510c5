"""This process's values as they are now, and the cache in front of the getters."""

from __future__ import annotations

import contextlib
import functools
import os
import weakref
from collections.abc import Mapping

from mlenv.core.fields import LOCAL, NODE_RANK, STANDARD_VARIABLES, AnyField, Field, T
from mlenv.core.values import Environment, Value
from mlenv.errors import ConfigError, NotSetError
from mlenv.registry.dotenv_file import Dotenv
from mlenv.registry.dotenv_keys import Keys
from mlenv.registry.dotenv_references import Scope
from mlenv.registry.journal import Write, held
from mlenv.registry.precedence import apply_precedence
from mlenv.registry.resolution import Inputs, Resolution
from mlenv.registry.state import Snapshot, startup_environment, state, world_variables
from mlenv.registry.torch_bridge import Group, default_group


class Current:
    """The values at one moment."""

    def __init__(self, dotenv: Dotenv | None = None) -> None:
        """With `dotenv`, the values as they would be with those files."""
        with state.lock:  # so that another thread's `set_dist()` is seen all or not at all
            if dotenv is None:
                state.dotenv()
            # The private dict behind `os.environ` compares as quickly as one variable is read.
            # Without it the mapping itself is compared, which is as right and far slower.
            self._environ, self._live = os.environ, getattr(os.environ, "_data", os.environ)
            self._copy, snapshot, group = dict(self._live), state.snapshot(), default_group()
        if dotenv is not None:
            snapshot = snapshot._replace(data=snapshot.data._replace(dotenv=dotenv))
        self.data, self.texts = snapshot.data, snapshot.environ.texts
        self.inputs = inputs_of(snapshot, group)
        self._group = None if group is None else weakref.ref(group)  # a strong one holds its port
        self._resolution: Resolution | None = None
        # As `inputs.dotenv`, but `${RANK}` and its kin are the getters' answers.
        self.dotenv = Keys(self.inputs.dotenv.found, Scope(self.texts, self._ask))

    def is_current(self) -> bool:
        group = default_group()
        if self._group is None:
            has_same_group = group is None
        else:
            has_same_group = group is not None and group is self._group()
        has_same_state = self.data is state.data and os.environ is self._environ
        return has_same_group and has_same_state and self._live == self._copy

    @property
    def resolution(self) -> Resolution:
        """On demand, so that a fault of the launcher's does not break users' own variables."""
        self._resolution = self._resolution or apply_precedence(self.inputs)
        return self._resolution

    def get_optional(self, field: Field[T]) -> T | None:
        return self.resolution.get(field)

    def get(self, field: Field[T]) -> T:
        return self.resolution.get_or_default(field)

    def setting(self, field: Field[T]) -> Value[T] | None:
        """Return the value of a field that no launcher has a say in: a user's, or `MLENV_*`."""
        if written := self.inputs.assigned.read(field) or self.inputs.loaded.read(field):
            return written
        inherited = self.inputs.inherited.read(field)
        if inherited is None:
            return self.dotenv.read(field)
        # `mlenv run` has exported the file's keys. Their lines are still the place to correct them.
        with contextlib.suppress(ConfigError):  # a file past the limits, which is not needed here
            entry = self.dotenv.entry(field.variable)
            if entry and not entry.problem and entry.text.strip() == inherited.text:
                return entry.value(field)
        return inherited

    def _ask(self, field: AnyField, or_default: bool) -> str | None:
        if (stated := self.get_optional(field)) is not None:
            return str(stated)
        if field is NODE_RANK and (text := self.inputs.inherited.text(field.variable)):
            return text  # a launch script's, which no getter reads
        try:
            return str(self.get(field)) if or_default else None
        except NotSetError:
            return None


def inputs_of(snapshot: Snapshot, group: Group | None) -> Inputs:
    """Sort the variables of this process by who wrote them."""
    data, environ = snapshot
    exports = held(data.exports, environ.texts)
    before_init = environ.changed({name: write.previous for name, write in exports.items()})
    writes = held(data.writes, before_init.texts)
    assigned = {name: write for name, write in writes.items() if write.is_assignment}
    loaded = {name: write for name, write in writes.items() if not write.is_assignment}
    unwritten = {name: write.previous for name, write in (exports | assigned).items()}
    unwritten |= dict.fromkeys(loaded)
    # A local variable that the program wrote after a setter's rank belongs to that rank.
    rewritten = {
        name: Write(text, None, name, True)
        for name in (field.variable for field in LOCAL)
        if name in data.locals_at_assignment and name not in unwritten
        if (text := environ.texts.get(name)) and text != data.locals_at_assignment[name]
    }
    numbers = None if group is None else (group.rank(), group.size())
    is_copy = group is state.parent.group
    return Inputs(
        data.launchers,
        environ.changed({n: text for n, text in unwritten.items() if n in STANDARD_VARIABLES}),
        assigned=_as_environment(assigned | exports | rewritten),
        assigned_nodes=data.exported_nodes,
        loaded=_as_environment(loaded),
        dotenv=Keys(data.dotenv or Dotenv(), Scope(environ.texts)),
        group=None if is_copy else numbers,
        parents_group=numbers if is_copy and world_variables() == state.parent.world else None,
        has_session=state.session is not None and state.session.is_live(),
        at_startup=functools.cache(startup_environment),
        at_import=data.import_environment,
        own_name=state.name,
    )


def _as_environment(writes: Mapping[str, Write]) -> Environment:
    texts = {name: write.text for name, write in writes.items()}
    return Environment(texts, sources={name: write.source for name, write in writes.items()})


_latest: Current | None = None  # only a cache: it is checked against the state at each use


def current() -> Current:
    global _latest
    latest = _latest
    if latest is None or not latest.is_current():
        latest = _latest = Current()
    return latest

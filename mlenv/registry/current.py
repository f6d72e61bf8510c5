"""This process's values as they are now: from the live state to the inputs of precedence."""

from __future__ import annotations

import contextlib
import functools
import weakref
from collections.abc import Collection, Mapping

from mlenv.core.fields import LOCAL, NODE_RANK, STANDARD_VARIABLES, AnyField, Field, T
from mlenv.core.values import Environment, Value
from mlenv.errors import ConfigError, NotSetError
from mlenv.registry.dotenv_file import Dotenv
from mlenv.registry.dotenv_keys import Keys
from mlenv.registry.dotenv_references import Scope
from mlenv.registry.environ_copy import EnvironCopy
from mlenv.registry.journal import Write, Writer
from mlenv.registry.precedence import apply_precedence
from mlenv.registry.resolution import GroupNumbers, Inputs, Resolution
from mlenv.registry.state import Snapshot, startup_environment, state, world_variables
from mlenv.registry.torch_bridge import Group, default_group


class Current:
    """The values at one moment. They hold until `os.environ`, the state or torch's group changes.

    Args:
        dotenv: files to use in place of the process's, to see what the values would be with them.
    """

    def __init__(self, dotenv: Dotenv | None = None) -> None:
        if dotenv is None:
            state.dotenv()  # which logs, and so comes before the lock
        with state.lock:  # so that another thread's `set_dist()` is seen all or not at all
            if dotenv is None:
                state.dotenv()  # again, in case of a `reset()` in between
            self._environ = EnvironCopy()
            snapshot = state.snapshot()
            group = default_group()
        if dotenv is not None:
            snapshot = snapshot._replace(data=snapshot.data._replace(dotenv=dotenv))
        self.data = snapshot.data
        self.texts = snapshot.environ.texts
        self.inputs = inputs_of(snapshot, group)
        # As `inputs.dotenv`, but `${RANK}` and its kin are the getters' answers.
        self.dotenv = Keys(self.inputs.dotenv.found, Scope(self.texts, self._text_for_reference))
        self._group = None if group is None else weakref.ref(group)  # a strong one holds its port
        self._resolution: Resolution | None = None

    def is_current(self) -> bool:
        """Tell whether nothing that the values depend on has changed."""
        group = default_group()
        if self._group is None:
            has_same_group = group is None
        else:
            has_same_group = group is not None and group is self._group()
        return has_same_group and self.data is state.data and self._environ.is_current()

    @property
    def resolution(self) -> Resolution:
        """The launchers' say. It is worked out on demand, so its faults spare users' variables."""
        if self._resolution is None:
            self._resolution = apply_precedence(self.inputs)
        return self._resolution

    def get_optional(self, field: Field[T]) -> T | None:
        return self.resolution.get(field)

    def get(self, field: Field[T]) -> T:
        return self.resolution.get_or_default(field)

    def setting(self, field: Field[T]) -> Value[T] | None:
        """Return the value of a field that no launcher has a say in: a user's, or `MLENV_*`."""
        written = self.inputs.assigned.read(field) or self.inputs.loaded.read(field)
        if written:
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

    def _text_for_reference(self, field: AnyField, or_default: bool) -> str | None:
        """Return what a reference such as `${RANK}` stands for; None if that is not known."""
        stated = self.get_optional(field)
        if stated is not None:
            return str(stated)
        if field is NODE_RANK and self.inputs.inherited.text(field.variable):
            return self.inputs.inherited.text(field.variable)  # a launch script's, not a getter's
        if not or_default:
            return None
        try:
            return str(self.get(field))
        except NotSetError:
            return None


_latest: Current | None = None  # only a cache: it is checked against the state at each use


def current() -> Current:
    """Return the values as they are now."""
    global _latest
    latest = _latest
    if latest is None or not latest.is_current():
        latest = Current()
        _latest = latest
    return latest


def inputs_of(snapshot: Snapshot, group: Group | None) -> Inputs:
    """Sort the variables of this process by who wrote them.

    `os.environ` mixes what the launcher set with what mlenv has written over it, but each has its
    own place in precedence. Say that srun starts a task, whose script calls `load_dotenv()` and
    `set_rank()`. The setter's RANK must beat srun's, and the file's MASTER_ADDR must still count
    as the file's. Neither may look like the work of a second launcher. The journal tells which
    variable is whose, and what each was before.
    """
    data, environ = snapshot
    exports = data.journal.held(environ.texts, Writer.INIT)
    before_init = environ.changed(data.journal.undoing(environ.texts, Writer.INIT))
    journal_before_init = data.journal.without_exports()
    assigned = journal_before_init.held(before_init.texts, Writer.SETTER)
    loaded = journal_before_init.held(before_init.texts, Writer.LOAD_DOTENV)

    # Launchers are detected in the environment without mlenv's own standard variables.
    inherited = environ.changed(
        {name: _inherited_text(name, before_init, assigned, loaded) for name in STANDARD_VARIABLES}
    )
    local_numbers = _programs_local_numbers(snapshot, {*exports, *assigned, *loaded})
    own_group, parents_group = _group_numbers(group)
    return Inputs(
        data.launchers,
        inherited,
        assigned=_as_environment(assigned | exports | local_numbers),
        assigned_nodes=data.exported_nodes,
        loaded=_as_environment(loaded),
        dotenv=Keys(data.dotenv or Dotenv(), Scope(environ.texts)),
        group=own_group,
        parents_group=parents_group,
        has_session=state.session is not None and state.session.is_live(),
        at_startup=functools.cache(startup_environment),
        at_import=data.import_environment,
        own_name=state.name,
    )


def _inherited_text(
    variable: str,
    before_init: Environment,
    assigned: Mapping[str, Write],
    loaded: Mapping[str, Write],
) -> str | None:
    """Return what is left of a standard variable without mlenv's writes."""
    if variable in loaded:
        return None  # the file has replaced it, which takes `override=True` if there was one
    if variable in assigned:
        return assigned[variable].previous
    return before_init.texts.get(variable)


def _programs_local_numbers(snapshot: Snapshot, written: Collection[str]) -> dict[str, Write]:
    """Return the local numbers that the program has put into `os.environ` after using a setter.

    A launcher's LOCAL_RANK does not fit a rank that a setter has replaced, and is passed over. One
    that the program has written since then belongs to the new rank, and counts as assigned.
    """
    at_assignment = snapshot.data.locals_at_assignment
    writes = {}
    for field in LOCAL:
        variable = field.variable
        if variable in written or variable not in at_assignment:
            continue
        text = snapshot.environ.texts.get(variable)
        if text and text != at_assignment[variable]:
            writes[variable] = Write(text, variable, Writer.SETTER)
    return writes


def _group_numbers(group: Group | None) -> tuple[GroupNumbers | None, GroupNumbers | None]:
    """Return the numbers of this process's own group, and of the copy that a fork has left."""
    if group is None:
        return None, None
    numbers = GroupNumbers(group.rank(), group.size())
    if group is not state.parent.group:
        return numbers, None
    if world_variables() == state.parent.world:
        return None, numbers
    return None, None  # the child has been given a world of its own


def _as_environment(writes: Mapping[str, Write]) -> Environment:
    texts = {name: write.text for name, write in writes.items()}
    return Environment(texts, sources={name: write.source for name, write in writes.items()})

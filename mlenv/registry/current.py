"""This process's values as they are now: from the live state to the arguments of `resolve()`."""

from __future__ import annotations

import contextlib
import weakref
from typing import TYPE_CHECKING, Any

from mlenv.core.fields import (
    LAUNCHER,
    LOCAL,
    NODE_RANK,
    STANDARD,
    WORLD,
    AnyField,
    Field,
    T,
)
from mlenv.core.values import Environment, Value, Values
from mlenv.errors import ConfigError, NotSetError
from mlenv.registry import inheritance
from mlenv.registry.dotenv_keys import Keys
from mlenv.registry.environ_copy import EnvironCopy
from mlenv.registry.precedence import resolve
from mlenv.registry.resolution import GroupNumbers, Resolution, Variables
from mlenv.registry.state import Data, state, world_variables
from mlenv.registry.torch_bridge import Group, default_group
from mlenv.registry.writes import held, undoing

if TYPE_CHECKING:
    from mlenv.registry.dotenv_file import Dotenv
    from mlenv.registry.dotenv_syntax import Entry

_RESOLVED: tuple[AnyField, ...] = (*STANDARD, LAUNCHER)  # what `resolve()` takes from `.env`


class Current:
    """The values at one moment. They hold until `os.environ`, the state or torch's group changes.

    Attributes:
        data: the state.
        environ: a copy of `os.environ`.
        writes: this process's writes and exports that `environ` still shows.
        dotenv: the `.env` files; by default the process's.
        keys: their keys, with references filled in.
    """

    def __init__(self, dotenv: Dotenv | None = None) -> None:
        if dotenv is None:
            state.dotenv()  # which logs, and so comes before the lock
        with state.lock:  # so that another thread's `set_dist()` is seen all or not at all
            self.dotenv = dotenv or state.dotenv()
            self._environ_copy = EnvironCopy()
            self.data, self.environ = state.snapshot()
            group = default_group()
        self.writes = self.data.holding(self.environ)
        self.keys = Keys(self.dotenv, self.environ.texts, self._text_for_reference)
        self._group = None if group is None else weakref.ref(group)  # a strong one holds its port
        self._group_numbers = _numbers_of(group)
        self._resolution: Resolution | None = None

    def is_current(self) -> bool:
        """Tell whether nothing that the values depend on has changed."""
        group = default_group()
        if self._group is None:
            has_same_group = group is None
        else:
            has_same_group = group is not None and group is self._group()
        return has_same_group and self.data is state.data and self._environ_copy.is_current()

    # The fields that launchers have a say in

    def get(self, field: Field[T]) -> T:
        """Return the field's value or its default, or raise `NotSetError`."""
        return self.resolution.get_or_default(field)

    def get_optional(self, field: Field[T]) -> T | None:
        return self.resolution.get(field)

    @property
    def resolution(self) -> Resolution:
        """The outcome of precedence.

        It is worked out on demand, so that a launcher's faults spare the user's variables.
        """
        if self._resolution is None:
            self._resolution = self.supposing(Values())
        return self._resolution

    def supposing(self, assigned: Values) -> Resolution:
        """Return the resolution that there would be after setters had assigned these."""
        variables = _split_by_writer(self.data, self.environ)
        variables = variables._replace(assigned=Values(*variables.assigned, *assigned))
        return resolve(variables, self._fields_in_dotenv(), self._group_numbers)

    def _fields_in_dotenv(self) -> Values:
        """Return what the files say. Their references are plain variables here, and ask nothing."""
        if not self.dotenv.files:
            return Values()
        keys = Keys(self.dotenv, self.environ.texts)
        values = []
        for field in _RESOLVED:
            write = self.writes.get(field.variable)
            values.append(write.entry.value(field) if write and write.entry else keys.read(field))
        return Values(*values)

    def _text_for_reference(self, field: AnyField, or_default: bool) -> str | None:
        """Return what a reference such as `${RANK}` stands for; None if that is not known."""
        stated = self.get_optional(field)
        if stated is not None:
            return str(stated)
        if field is NODE_RANK and self.environ.text(field.variable):
            return self.environ.text(field.variable)  # a launch script's, and not a getter's
        if not or_default:
            return None
        try:
            return str(self.get(field))
        except NotSetError:
            return None

    # All other variables

    def setting(self, field: Field[T]) -> Value[T] | None:
        """Return the value of a field that no launcher has a say in: a user's, or `MLENV_*`."""
        variable = field.variable
        text = self.environ.text(variable)
        if text is None:
            return self.keys.read(field)
        if entry := self.entry_behind(variable):
            return entry.value(field)
        write = self.writes.get(variable)
        return Value(field, variable, text, write.source if write else None)

    def origin_of(self, variable: str) -> str:
        """Return where a variable of `os.environ` has come from, as a message has it."""
        behind = self.entry_behind(variable) or self.writes.get(variable)
        return behind.source if behind else "the environment"

    def entry_behind(self, variable: str) -> Entry | None:
        """Return the line of `.env` that a variable was exported from, by whomever."""
        if write := self.writes.get(variable):
            return write.entry
        text = self.environ.texts.get(variable)
        with contextlib.suppress(ConfigError):  # a file past the limits, which is not needed here
            entry = self.keys.entry(variable)
            if entry is None or text is None or entry.text != text:
                return None
            is_inherited = self.data.at_start.texts.get(variable) == text
            if entry.is_named or variable in self.dotenv.exported_by_launcher or not is_inherited:
                return entry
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


def resolution_of(environ: Environment) -> Resolution:
    """Return the resolution of a process that has inherited `environ`, and has no `.env`."""
    return resolve(Variables(state.data.launchers, environ, at_start=environ), Values(), None)


def _split_by_writer(data: Data, environ: Environment) -> Variables:
    """Separate what mlenv has written to `os.environ` from what the launchers have.

    Say that srun starts a task, whose script calls `load_dotenv()` and `set_rank()`. The setter's
    RANK must beat srun's, and the file's MASTER_ADDR must still count as the file's. Neither may
    look like the work of a second launcher.
    """
    inherited = environ
    assigned: list[Value[Any]] = [*_programs_local_numbers(data, environ), *data.nodes]
    for writes in (data.exports, data.writes):  # from the top layer down
        holding = held(writes, inherited.texts)
        previous = undoing(writes, inherited.texts)
        changes: dict[str, str | None] = {}
        for field in _RESOLVED:
            if write := holding.get(field.variable):
                if write.entry:
                    # A file that has replaced a variable, with `override=True`, is to beat it.
                    changes[field.variable] = None
                else:
                    changes[field.variable] = previous[field.variable]
                    assigned.insert(0, Value(field, field.variable, write.text, write.source))
        if inheritance.VARIABLE in previous:
            changes[inheritance.VARIABLE] = previous[inheritance.VARIABLE]
        inherited = inherited.changed(changes)
    return Variables(data.launchers, inherited, data.at_start, Values(*assigned))


def _programs_local_numbers(data: Data, environ: Environment) -> list[Value[int]]:
    """Return the local numbers that the program has put into `os.environ` after using a setter.

    A launcher's LOCAL_RANK does not fit a rank that a setter has replaced, and is passed over. One
    that the program has written since then belongs to the new rank, and counts as assigned.
    """
    holding = data.holding(environ)
    setters = [data.writes[each.variable] for each in WORLD if each.variable in data.writes]
    numbers = []
    for field in LOCAL:
        value = environ.read(field)
        if value is None or field.variable in holding:
            continue
        text = environ.texts[field.variable]
        if any(not write.entry and write.before.get(field.variable) != text for write in setters):
            numbers.append(value)
    return numbers


def _numbers_of(group: Group | None) -> GroupNumbers | None:
    """Return what the default group says of this process."""
    if group is None:
        return None
    if group is state.parent.group:  # the copy that a fork has left
        has_own_rank = any(field.variable in state.data.writes for field in WORLD)
        if has_own_rank or world_variables() != state.parent.world:
            return None
    is_of_init = state.session is not None and state.session.is_live()
    return GroupNumbers(group.rank(), group.size(), is_of_init)

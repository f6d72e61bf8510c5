"""What goes into `apply_precedence()`, what comes out, and whether that fits together."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from functools import partial
from types import EllipsisType
from typing import Any, NamedTuple

from mlenv.core import fields
from mlenv.core.fields import AnyField, Field, T
from mlenv.core.values import Environment, Value, Values, known
from mlenv.detection.base import Launcher, Source
from mlenv.errors import ConfigError, NotSetError
from mlenv.registry.dotenv_file import Dotenv
from mlenv.registry.dotenv_keys import Keys
from mlenv.registry.dotenv_references import Scope
from mlenv.registry.inheritance import Inheritance

DEFAULT = "default"  # as a value's source
_NOTHING = Environment({})


class Inputs(NamedTuple):
    """All that the values depend on."""

    launchers: Sequence[Launcher]
    inherited: Environment  # as the launchers left it, without mlenv's own standard variables
    assigned: Environment = _NOTHING  # by setters and `init()`
    assigned_nodes: Values = Values()
    loaded: Environment = _NOTHING  # by `load_dotenv()`
    dotenv: Keys = Keys(Dotenv(), Scope({}))
    group: tuple[int, int] | None = None  # rank and size of the default process group
    parents_group: tuple[int, int] | None = None  # the same of the copy that a fork left
    has_session: bool = False  # the group is that of an `init()`
    at_startup: Callable[[], Environment] = lambda: _NOTHING  # empty if the system cannot tell
    at_import: Environment = _NOTHING
    own_name: str | None = None

    def from_dotenv(self, field: Field[T]) -> Value[T] | None:
        return self.loaded.read(field) or self.dotenv.read(field)

    def setting(self, field: Field[T]) -> Value[T] | None:
        """Return the value of a field that no launcher has a say in: a user's, or `MLENV_*`."""
        layers = (self.assigned, self.loaded, self.inherited, self.dotenv)
        return next(filter(None, (layer.read(field) for layer in layers)), None)

    def at_start(self) -> Environment:
        """Return the variables that the process has inherited, as nearly as can be told."""
        environ = self.at_startup()
        return environ if environ.texts else self.at_import

    def is_from_dotenv(self, field: AnyField) -> bool:
        """Tell whether a setting is the file's, also after the program has copied the file."""
        setting, in_file = self.setting(field), self.from_dotenv(field)
        if setting is None or in_file is None or setting.text != in_file.text:
            return False
        return self.at_start().text(field.variable) != setting.text


class Resolution(NamedTuple):
    """A field's value is that of the first source that has one."""

    sources: Sequence[Source]
    # What was learnt on the way to those:
    inputs: Inputs
    inheritance: Inheritance
    own: Sequence[Source]  # the group and the setters
    found: Sequence[Source]  # the launchers, before any was overruled
    forced: Value[str] | None  # MLENV_LAUNCHER, if it applies
    launchers: Sequence[Source]  # those that count, with all that they say
    file: Source
    dotenv: Source  # the fields that the launcher leaves to the file
    conflict: str = ""  # the error for the rank, if variables are at odds about it
    has_foreign_group: bool = False  # the default group is a library's, of this process alone

    def where(self, counts: Callable[[Source, Value[Any]], bool]) -> Resolution:
        return self._replace(sources=[s.where(partial(counts, s)) for s in self.sources])

    def with_derived(self, *values: Value[Any] | None) -> Resolution:
        return self._replace(sources=[*self.sources, Source(Values(*values), kind="derived")])

    def value(self, field: Field[T]) -> Value[T] | None:
        return next((s.values[field] for s in self.sources if field in s.values), None)

    def get(self, field: Field[T]) -> T | None:
        value = self.value(field)
        return None if value is None else value.get()

    def supplier(self, field: AnyField) -> Source | None:
        """Return the source that states the field's value; None if that is derived or unset."""
        source = next((source for source in self.sources if field in source.values), None)
        return None if source is None or source.kind == "derived" else source

    def agrees(self, source: Source, numbers: Iterable[Field[int]] = fields.WORLD) -> bool:
        """Tell whether `source` describes the rank and world that won."""
        for field in numbers:
            offered = source.values.get(field)
            if offered is None or offered is self.value(field):
                continue
            expected = self.get(field)
            try:
                if offered.get() != expected:
                    return False
            except ConfigError:
                return False
        return True

    def is_alone(self) -> bool:
        """Tell whether this is a world of one, so that the defaults are facts and no guess."""
        if self.value(fields.WORLD_SIZE):
            return self.get(fields.WORLD_SIZE) == 1
        if any(source.defines_world for source in self.sources):
            return False
        return all(self.get(field) in (None, field.default) for field in fields.NUMBERS)

    def on_one_node(self) -> bool:
        if self.value(fields.LOCAL_WORLD_SIZE):
            return self.get(fields.LOCAL_WORLD_SIZE) == self.get(fields.WORLD_SIZE)
        return self.get(fields.NUM_NODES) == 1

    def launched_on_several_nodes(self) -> bool:
        if not any(source.defines_world for source in self.launchers):
            return False
        local, world = self.value(fields.LOCAL_WORLD_SIZE), self.value(fields.WORLD_SIZE)
        if local and world and not self.conflict:
            return local.get() < world.get()
        counts = [source.values.get(fields.NUM_NODES) for source in self.launchers]
        return any(count.get() > 1 for count in counts if count)

    def value_or_default(self, field: Field[T]) -> Value[T] | None:
        """Return the field's value, or its default where that is no guess."""
        if value := self.value(field):
            return value
        if field.variable == fields.INIT_METHOD.variable and (self.get(fields.WORLD_SIZE) or 1) > 1:
            return Value(field, field.variable, "env://", DEFAULT)
        if not isinstance(field.default, EllipsisType) and self.is_alone():
            return known(field, field.default, DEFAULT)
        return None

    def is_programs(self, field: AnyField) -> bool:
        """Tell whether the program, or mlenv in an ancestor, has set the field's variable."""
        return is_programs(field.variable, self.inputs, self.inheritance)

    def get_or_default(self, field: Field[T]) -> T:
        """Return the field's value, else its default if that fits all that is known.

        Raises:
            NotSetError: nothing supplies the value, and a default would be a guess.
        """
        if value := self.value_or_default(field):
            return value.get()
        if isinstance(field.default, EllipsisType):
            raise field.not_set()
        if self._leaves_room_for_default(field):
            return field.default
        raise self._unknown(field)

    def _stated_numbers(self) -> Values:
        return Values(*(self.value(field) for field in fields.NUMBERS if self.supplier(field)))

    def _leaves_room_for_default(self, field: AnyField) -> bool:
        """A program that sets the fields one by one may read the others in between."""
        stated = self._stated_numbers()
        if stated.has(*fields.WORLD) or field is fields.WORLD_SIZE:
            return False
        local_rank = self.get(fields.LOCAL_RANK)
        if local_rank and field in (fields.RANK, fields.LOCAL_WORLD_SIZE):
            return False
        return all(self._is_set_here(value.field) for value in stated)

    def _is_set_here(self, field: AnyField) -> bool:
        supplier = self.supplier(field)
        if supplier is None or not supplier.launcher.is_plain:
            return supplier is not None and supplier.kind == "assigned"
        return _has_changed(field.variable, self.inputs)

    def _unknown(self, field: AnyField) -> NotSetError:
        if field in fields.WORLD:
            supplier = self.supplier(fields.RANK)
            fix = (supplier and supplier.problem) or (
                f"Set {field.variable} for each process, or set MLENV_LAUNCHER=none to run alone."
            )
        elif field in fields.LOCAL:
            fix = f"Ask after init(), which counts it, or set {field.variable}."
        else:
            fix = "Ask after init(), which counts it."
        if field in fields.STANDARD:
            fix += f" get_{field.name}_optional() returns None instead."
        known_numbers = " and ".join(map(str, self._stated_numbers().only(fields.WORLD)))
        known_numbers = known_numbers or " and ".join(map(str, self._stated_numbers()))
        return NotSetError(
            f"nothing supplies {field.name}, and with {known_numbers} this process may be one of "
            f"several. {fix}"
        )

    def shadowed(self, field: Field[T]) -> list[Value[T]]:
        """Return the other values on offer for `field`."""
        sources = (*self.own, *self.launchers, self.file, *self.found)
        offers = [source.values[field] for source in sources if field in source.values]
        distinct = {(offer.source, offer.text): offer for offer in offers}
        if chosen := self.value(field):
            distinct.pop((chosen.source, chosen.text), None)
        return list(distinct.values())

    def starter(self) -> Source | None:
        """Return the launcher that started this very rank."""
        return next((s for s in self.launchers if s.defines_world and self.agrees(s)), None)

    def launcher(self) -> tuple[str, str]:
        """Return the launcher's name and the reason for choosing it."""
        if starter := self.starter():
            if starter.launcher.is_plain and self.inheritance.launcher:
                return self.inheritance.launcher, "the parent process called init()"
            return starter.launcher.name, f"{self.forced} forces it" if self.forced else starter.why
        for source in (*self.own, *self.launchers, self.dotenv):
            stated = next(filter(None, map(source.values.get, fields.WORLD)), None)
            if stated and source.kind != "group":
                plain = next(each for each in self.inputs.launchers if each.is_plain)
                return (source.launcher if source.problem else plain).name, f"{stated} is set"
        if self.forced:
            return Launcher.name, f"{self.forced} forces it"
        reasons = [s.why for s in self.launchers if s.why and not s.launcher.is_plain]
        return Launcher.name, reasons[0] if reasons else "no launcher's variables are set"

    def launcher_in_use(self) -> Launcher:
        name = self.launcher()[0]
        return next((each for each in self.inputs.launchers if each.name == name), Launcher())


def _has_changed(variable: str, inputs: Inputs) -> bool:
    return inputs.inherited.text(variable) != inputs.at_start().text(variable)


def is_programs(variable: str, inputs: Inputs, inheritance: Inheritance) -> bool:
    """Tell whether the program has written a standard variable, or mlenv has in an ancestor."""
    return variable in inheritance.valid or _has_changed(variable, inputs)

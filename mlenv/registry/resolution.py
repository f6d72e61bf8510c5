"""What goes into `precedence.resolve()`, and what comes out."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from functools import partial
from types import EllipsisType
from typing import Any, NamedTuple

from mlenv.core import fields
from mlenv.core.fields import AnyField, Field, T
from mlenv.core.values import Environment, Value, Values, known
from mlenv.detection.base import Launcher, Source
from mlenv.detection.torchrun import Plain
from mlenv.errors import ConfigError, NotSetError
from mlenv.registry.inheritance import Note

DEFAULT = "default"  # as a value's source


class Variables(NamedTuple):
    """A process's environment, split by who has written it."""

    launchers: Sequence[Launcher]  # those that may have
    inherited: Environment  # by launchers and the program: all but mlenv's own writes
    at_start: Environment  # by launchers alone
    assigned: Values = Values()  # by setters and `init()`

    def is_changed(self, variable: str) -> bool:
        """Tell whether the program has written to `os.environ[variable]`."""
        return self.inherited.text(variable) != self.at_start.text(variable)


class GroupNumbers(NamedTuple):
    """What torch's default process group says of this process."""

    rank: int
    size: int
    is_of_init: bool  # `init()` has made it, or adopted it


class Resolution(NamedTuple):
    """The outcome of precedence. A field's value is that of the first source that has one.

    A value is parsed only when it is read, so a bad one breaks only those who ask for it.
    """

    # What was learnt on the way:
    variables: Variables
    parents_note: Note
    own: Sequence[Source]  # the group and the setters
    found: Sequence[Source]  # the launchers, before any was overruled
    forced: Value[str] | None  # MLENV_LAUNCHER, if it applies
    launchers: Sequence[Source]  # those that count, with all that they say
    in_dotenv: Values  # the standard variables of `.env`, and its MLENV_LAUNCHER
    left_to_dotenv: Source  # those that the launcher leaves to the file
    copies: Values  # those that the program has copied into `os.environ`
    # The outcome, which `with_sources()` sets:
    sources: Sequence[Source] = ()
    chosen: Values = Values()
    conflict: str = ""  # the error for the rank, if variables are at odds about it
    has_foreign_group: bool = False  # the default group is a library's, of this process alone

    def with_sources(self, sources: Sequence[Source]) -> Resolution:
        chosen = Values(*[value for source in reversed(sources) for value in source.values])
        return self._replace(sources=sources, chosen=chosen)

    def where(self, counts: Callable[[Source, Value[Any]], bool]) -> Resolution:
        """Return this with only the values that `counts` accepts."""
        sources = [source.where(partial(counts, source)) for source in self.sources]
        return self.with_sources(sources)

    def with_derived(self, *values: Value[Any] | None) -> Resolution:
        """Return this with `values` as a last source."""
        return self.with_sources([*self.sources, Source(Values(*values), kind="derived")])

    # Values

    def value(self, field: Field[T]) -> Value[T] | None:
        return self.chosen.get(field)

    def get(self, field: Field[T]) -> T | None:
        """Return the field's value, parsed; None if no source has one, even with a default."""
        value = self.chosen.get(field)
        return None if value is None else value.get()

    def supplier(self, field: AnyField) -> Source | None:
        """Return the source that states the field's value; None if that is derived or unset."""
        for source in self.sources:
            if field in source.values:
                return None if source.kind == "derived" else source
        return None

    def shadowed(self, field: Field[T]) -> list[Value[T]]:
        """Return the other values on offer for `field`."""
        sources = (*self.own, *self.launchers, Source(self.in_dotenv), *self.found)
        offers = [source.values[field] for source in sources if field in source.values]
        distinct = {(offer.source, offer.text): offer for offer in offers}
        if chosen := self.value(field):
            distinct.pop((chosen.source, chosen.text), None)
        return list(distinct.values())

    def is_set_by_program(self, field: AnyField) -> bool:
        """Tell whether the program, or mlenv in an ancestor, has set the field's variable."""
        return is_set_by_program(field, self.variables, self.parents_note)

    def is_forced_by_dotenv(self) -> bool:
        """Tell whether MLENV_LAUNCHER applies and is the file's, so that it may be left over."""
        return self.forced is not None and self.forced is self.in_dotenv.get(fields.LAUNCHER)

    # The shape of the job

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

    def has_group(self) -> bool:
        return any(source.kind == "group" for source in self.own)

    def is_alone(self) -> bool:
        """Tell whether this is a world of one, so that the defaults are facts and no guess."""
        if self.value(fields.WORLD_SIZE):
            return self.get(fields.WORLD_SIZE) == 1
        if any(source.defines_world for source in self.sources):
            return False
        return all(self.get(field) in (None, field.default) for field in fields.NUMBERS)

    def on_one_node(self) -> bool:
        """Tell whether the whole world is known to be on this node."""
        if self.value(fields.LOCAL_WORLD_SIZE):
            return self.get(fields.LOCAL_WORLD_SIZE) == self.get(fields.WORLD_SIZE)
        return self.get(fields.NUM_NODES) == 1

    def launched_on_several_nodes(self) -> bool:
        """Tell whether a launcher is known to have started ranks on other nodes too."""
        if not any(source.defines_world for source in self.launchers):
            return False
        local = self.value(fields.LOCAL_WORLD_SIZE)
        world = self.value(fields.WORLD_SIZE)
        if local and world and not self.conflict:
            return local.get() < world.get()
        counts = [source.values.get(fields.NUM_NODES) for source in self.launchers]
        return any(count.get() > 1 for count in counts if count)

    # Defaults

    def value_or_default(self, field: Field[T]) -> Value[T] | None:
        """Return the field's value, or its default where that is no guess."""
        if value := self.value(field):
            return value
        if field.variable == fields.INIT_METHOD.variable:
            is_one_of_several = self.get(fields.WORLD_SIZE) not in (None, 1)
            return Value(field, field.variable, "env://", DEFAULT) if is_one_of_several else None
        if not isinstance(field.default, EllipsisType) and self.is_alone():
            return known(field, field.default, DEFAULT)
        return None

    def get_or_default(self, field: Field[T]) -> T:
        """Return the field's value, else its default if that fits all that is known.

        This is a getter's answer. Unlike `value_or_default()`, it also gives the default to a
        program that is still setting the fields one by one.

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
        """Tell whether the program is still setting the fields one by one.

        It may read the others in between, and gets their defaults unless those cannot be right.
        """
        stated = self._stated_numbers()
        if stated.has(*fields.WORLD) or field is fields.WORLD_SIZE:
            return False
        local_rank = self.get(fields.LOCAL_RANK)
        if local_rank and field in (fields.RANK, fields.LOCAL_WORLD_SIZE):
            return False
        return all(self._is_set_here(value.field) for value in stated)

    def _is_set_here(self, field: AnyField) -> bool:
        """Tell whether this very process has set the field, by a setter or in `os.environ`."""
        supplier = self.supplier(field)
        if supplier is None:
            return False
        if supplier.launcher.is_plain:
            return self.variables.is_changed(field.variable)
        return supplier.kind == "assigned"

    def _unknown(self, field: AnyField) -> NotSetError:
        """Return the error for a number that could only be guessed."""
        supplier = self.supplier(fields.RANK)
        if field in fields.WORLD and supplier and supplier.problem:
            fix = supplier.problem
        elif field in fields.WORLD:
            fix = f"Set {field.variable} for each process, or set MLENV_LAUNCHER=none to run alone."
        elif field in fields.LOCAL:
            fix = f"Ask after init(), which counts it, or set {field.variable}."
        else:
            fix = "Ask after init(), which counts it."
        if field in fields.STANDARD:
            fix += f" get_{field.name}_optional() returns None instead."
        stated = self._stated_numbers()
        hints = list(stated.only(fields.WORLD)) or list(stated)
        return NotSetError(
            f"nothing supplies {field.name}, and with {' and '.join(map(str, hints))} this process "
            f"may be one of several. {fix}"
        )

    # The launcher

    def starter(self) -> Source | None:
        """Return the launcher that started this very rank."""
        for source in self.launchers:
            if source.defines_world and self.agrees(source):
                return source
        return None

    def launcher(self) -> tuple[str, str]:
        """Return the launcher's name and the reason for choosing it."""
        if starter := self.starter():
            if starter.launcher.is_plain and self.parents_note.init.get("launcher"):
                return self.parents_note.init["launcher"], "the parent process called init()"
            why = f"{self.forced} forces it" if self.forced else starter.why
            return starter.launcher.name, why
        # No launcher has, but something else may have given a rank or a world size.
        for source in (*self.own, *self.launchers, self.left_to_dotenv):
            stated = source.values.get(fields.RANK) or source.values.get(fields.WORLD_SIZE)
            if stated and source.kind != "group":
                name = source.launcher.name if source.problem else Plain.name
                return name, f"{stated} is set"
        if self.forced:
            return Launcher.name, f"{self.forced} forces it"
        for source in self.launchers:
            if source.why and not source.launcher.is_plain:
                return Launcher.name, source.why
        return Launcher.name, "no launcher's variables are set"

    def launcher_name(self) -> str:
        name, _ = self.launcher()
        return name

    def launcher_in_use(self) -> Launcher:
        name = self.launcher_name()
        return next((each for each in self.variables.launchers if each.name == name), Launcher())


def is_set_by_program(field: AnyField, variables: Variables, parents_note: Note) -> bool:
    """Tell whether the program has written a standard variable, or mlenv has in an ancestor."""
    return field.variable in parents_note.meant or variables.is_changed(field.variable)

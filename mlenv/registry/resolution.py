"""What the values depend on, and the sources that come of it, in order of precedence."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from types import EllipsisType
from typing import Final, NamedTuple

from mlenv.core.fields import (
    INIT_METHOD,
    LOCAL,
    LOCAL_WORLD_SIZE,
    NUM_NODES,
    NUMBERS,
    STANDARD_VARIABLES,
    WORLD,
    WORLD_SIZE,
    AnyField,
    Field,
    T,
)
from mlenv.core.values import Environment, Value, Values, known
from mlenv.errors import ConfigError
from mlenv.launchers.base import Launcher, Source
from mlenv.registry.dotenv_file import Dotenv
from mlenv.registry.inheritance import Inheritance
from mlenv.registry.state import Snapshot, Write, held, startup_environment, state, world_variables
from mlenv.registry.torch_bridge import Group

_NOTHING = Environment({})


class Inputs(NamedTuple):
    launchers: Sequence[Launcher]
    inherited: Environment  # as the launchers left it, without mlenv's own standard variables
    assigned: Environment = _NOTHING  # by setters and `init()`
    assigned_nodes: Values = Values()
    loaded: Environment = _NOTHING  # by `load_dotenv()`
    dotenv: Dotenv = Dotenv()
    group: tuple[int, int] | None = None  # rank and size of the default process group
    parents_group: tuple[int, int] | None = None  # the same of the copy that a fork left
    at_startup: Callable[[], Environment] = lambda: _NOTHING
    own_name: str | None = None

    def from_dotenv(self, field: Field[T]) -> Value[T] | None:
        return self.loaded.read(field) or self.dotenv.read(field)

    def setting(self, field: Field[T]) -> Value[T] | None:
        """Return the value of a field that no launcher has a say in: a user's, or `MLENV_*`."""
        layers = (self.assigned, self.loaded, self.inherited, self.dotenv)
        return next(filter(None, (layer.read(field) for layer in layers)), None)


def of_this_process(snapshot: Snapshot, group: Group | None) -> Inputs:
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
        dotenv=data.dotenv or Dotenv(),
        group=None if is_copy else numbers,
        parents_group=numbers if is_copy and world_variables() == state.parent.world else None,
        at_startup=startup_environment,
        own_name=state.name,
    )


def _as_environment(writes: Mapping[str, Write]) -> Environment:
    texts = {name: write.text for name, write in writes.items()}
    return Environment(texts, sources={name: write.source for name, write in writes.items()})


DEFAULT = "default"  # as a value's source


class Layers:
    """A field's value is that of the first source that has one."""

    def __init__(self, sources: Iterable[Source], launchers: Sequence[Source]) -> None:
        self.sources: Final = tuple(sources)
        self.launchers: Final = launchers  # with all that they say, whether it counts or not

    def value(self, field: Field[T]) -> Value[T] | None:
        return next(
            (source.values[field] for source in self.sources if field in source.values), None
        )

    def get(self, field: Field[T]) -> T | None:
        value = self.value(field)
        return None if value is None else value.get()

    def supplier(self, field: AnyField) -> Source | None:
        """Return the source that states the field's value; None if that is derived or unset."""
        source = next((source for source in self.sources if field in source.values), None)
        return None if source is None or source.kind == "derived" else source

    def agrees(self, source: Source, fields: Iterable[Field[int]] = WORLD) -> bool:
        """Tell whether `source` describes the rank and world that won."""
        for field in fields:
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
        if self.value(WORLD_SIZE):
            return self.get(WORLD_SIZE) == 1
        if any(source.defines_world for source in self.sources):
            return False
        return all(self.get(field) in (None, field.default) for field in NUMBERS)

    def on_one_node(self) -> bool:
        if self.value(LOCAL_WORLD_SIZE):
            return self.get(LOCAL_WORLD_SIZE) == self.get(WORLD_SIZE)
        return self.get(NUM_NODES) == 1

    def launched_on_several_nodes(self) -> bool:
        if not any(source.defines_world for source in self.launchers):
            return False
        local, world = self.value(LOCAL_WORLD_SIZE), self.value(WORLD_SIZE)
        if local and world:
            return local.get() < world.get()
        counts = [source.values.get(NUM_NODES) for source in self.launchers]
        return any(count.get() > 1 for count in counts if count)


class Resolution(Layers):
    """The layers of a process, with what was learnt on the way to them."""

    def __init__(
        self,
        layers: Layers,
        *,
        inputs: Inputs,
        inheritance: Inheritance,
        found: Sequence[Source],
        forced: Value[str] | None,
        dotenv: Source,
        own: Sequence[Source],
        file: Source,
    ) -> None:
        super().__init__(layers.sources, layers.launchers)
        self.inputs: Final = inputs
        self.inheritance: Final = inheritance
        self.found: Final = found  # the launchers, before any was overruled
        self.forced: Final = forced  # MLENV_LAUNCHER, if it applies
        self.dotenv: Final = dotenv  # the fields that the launcher leaves to the file
        self._own: Final = own  # the group and the setters
        self._file: Final = file

    def value_or_default(self, field: Field[T]) -> Value[T] | None:
        """Return the field's value, or its default where that is no guess."""
        if value := self.value(field):
            return value
        if field.variable == INIT_METHOD.variable and (self.get(WORLD_SIZE) or 1) > 1:
            return Value(field, field.variable, "env://", DEFAULT)
        if not isinstance(field.default, EllipsisType) and self.is_alone():
            return known(field, field.default, DEFAULT)
        return None

    def shadowed(self, field: Field[T]) -> list[Value[T]]:
        """Return the other values on offer for `field`."""
        sources = (*self._own, *self.launchers, self._file, *self.found)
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
        for source in (*self._own, *self.launchers, self.dotenv):
            stated = next(filter(None, map(source.values.get, WORLD)), None)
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

"""Everything that the values depend on, sorted by where it came from and frozen."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

from mlenv.fields import LOCAL, STANDARD_VARIABLES, Field, T
from mlenv.launchers.base import Launcher
from mlenv.registry.dotenv_file import Dotenv
from mlenv.registry.state import Snapshot, Write, held, startup_environment, state, world_variables
from mlenv.registry.torch_group import Group
from mlenv.values import Environment, Value, Values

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

"""Which source a value comes from. Pure: each step returns something new."""

from __future__ import annotations

from collections.abc import Sequence

from mlenv.core.fields import (
    ENDPOINT,
    JOB,
    JOB_ID,
    LAUNCHER,
    LOCAL,
    NODE,
    NODE_RANK,
    RESTART_COUNT,
    STANDARD,
    WORLD,
    Field,
    T,
)
from mlenv.core.values import Environment, Value, Values, known
from mlenv.detection import detect
from mlenv.detection.base import Launcher, Source
from mlenv.errors import ConfigError
from mlenv.registry.conflicts import may_be_first_worker, with_conflicts
from mlenv.registry.derived import (
    with_derived_endpoint,
    with_derived_layout,
    without_laptop_endpoint,
)
from mlenv.registry.dotenv_copies import without_dotenv_copies
from mlenv.registry.inheritance import Inheritance, inherit, mark
from mlenv.registry.resolution import Inputs, Resolution, is_programs

_WORLD = {field.variable for field in WORLD}
_IDENTITY = _WORLD | {field.variable for field in LOCAL}


def apply_precedence(inputs: Inputs) -> Resolution:
    """Return the sources of this process's fields, the first of which counts."""
    group = inputs.group or inputs.parents_group
    if group and group[1] == 1 and not inputs.has_session:
        # A library such as vLLM makes a group of one for itself, which says nothing about the job.
        without_group = _in_order(inputs._replace(group=None, parents_group=None))
        if not _is_certainly_alone(without_group):
            return without_group._replace(has_foreign_group=True)
    return _in_order(inputs)


def _is_certainly_alone(layers: Resolution) -> bool:
    try:
        return layers.is_alone()
    except ConfigError:
        return False


def _in_order(inputs: Inputs) -> Resolution:
    """All of precedence, in the order of docs/precedence.md."""
    # 1. The process environment: the group and the setters, then the launchers, innermost first.
    #    What an ancestor exported for another launch, or what was copied from `.env`, is left out.
    found = detect(inputs.launchers, inputs.inherited)
    inheritance = inherit(inputs.inherited, found, inputs.own_name)
    environ = inputs.inherited.without(inheritance.outdated)
    environ = without_dotenv_copies(environ, inputs, found, inheritance.valid)
    forced = _forced_launcher(inputs, found)
    own = _own_sources(inputs)
    launchers = _launchers_that_count(inputs, environ, found, forced, inheritance)

    # 2. `.env`, as far as the launcher leaves room for it.
    file = Source(Values(*map(inputs.from_dotenv, STANDARD)), kind="dotenv")
    dotenv = _what_is_left_to(file, own, launchers, forced)

    # The innermost of these that defines a world supplies it. Others fill in where they agree.
    sources = [*own, *launchers, dotenv]
    layers = Resolution(sources, inputs, inheritance, own, found, forced, launchers, file, dotenv)
    layers = with_conflicts(_one_job(_one_world(layers)))

    # 3. What follows from the launcher. 4. The default: see `Resolution.value_or_default`.
    layers = with_derived_layout(layers)
    layers = without_laptop_endpoint(layers)
    return with_derived_endpoint(layers)


# 1. The process environment


def _own_sources(inputs: Inputs) -> list[Source]:
    values = Values(*map(inputs.assigned.read, STANDARD), *inputs.assigned_nodes)
    assigned = Source(values, kind="assigned", defines_world=values.has(*WORLD))
    if inputs.group:
        return [_group_source(inputs.group, values), assigned]
    if inputs.parents_group:
        return [assigned, _group_source(inputs.parents_group, Values())]
    return [assigned]


def _group_source(numbers: tuple[int, int], assigned: Values) -> Source:
    def origin_of(field: Field[int], number: int) -> Value[int]:
        value = assigned.get(field)
        is_confirmed = value and value.text == str(number)
        return value if value and is_confirmed else known(field, number, "the process group")

    return Source(Values(*map(origin_of, WORLD, numbers)), kind="group", defines_world=True)


def _forced_launcher(inputs: Inputs, found: Sequence[Source]) -> Value[str] | None:
    """Return MLENV_LAUNCHER, unless it is `.env`'s and the launcher leaves nothing to that."""
    setting, in_file = inputs.setting(LAUNCHER), inputs.from_dotenv(LAUNCHER)
    agent = next((source for source in found if source.launcher.starts_workers), None)
    if agent and setting and in_file and setting.text == in_file.text:
        at_startup = inputs.at_startup().text(LAUNCHER.variable)
        if at_startup != setting.text or agent.launcher.clears_settings:
            return None
    names = [launcher.name for launcher in inputs.launchers]
    if setting and setting.get() not in (*names, Launcher.name):
        raise ConfigError(f"{setting} names no launcher. Use one of {', '.join(names)} or none.")
    return setting


def _launchers_that_count(
    inputs: Inputs,
    environ: Environment,
    found: Sequence[Source],
    forced: Value[str] | None,
    inheritance: Inheritance,
) -> list[Source]:
    """Launchers inside a forced one, and those of an earlier launch, keep only their job facts."""
    name = forced.get() if forced else None
    plain_wins = any(each.is_plain and each.name == name for each in inputs.launchers)
    if forced and not plain_wins:
        its_own = {v.variable for s in found if s.launcher.name == name for v in s.values}
        environ = environ.without(_IDENTITY - its_own - inheritance.valid)
    if not forced and any(may_be_first_worker(source, environ) for source in found):
        plain_wins = any(is_programs(variable, inputs, inheritance) for variable in _WORLD)
    sources = detect(inputs.launchers, environ, plain_wins=plain_wins)
    starters = [source.launcher.name for source in sources if source.defines_world]
    if name not in (None, Launcher.name, *starters):
        raise ConfigError(
            f"{forced} forces a launcher that did not start this process (found: "
            f"{', '.join(starters) or 'none'}). Start it with that launcher, or unset "
            "MLENV_LAUNCHER."
        )

    counted, is_overruled = [], forced is not None
    for source in sources:
        is_overruled = is_overruled and source.launcher.name != name
        if source.launcher.is_plain:
            counted.append(source._replace(values=Values(*source.values, *inheritance.nodes)))
        elif is_overruled or mark(source) in inheritance.outdated_launchers:
            counted.append(Source(source.values.only(JOB), source.launcher))
        else:
            counted.append(source)
    return counted


# 2. `.env`, and one world from all of these


def _what_is_left_to(
    file: Source, own: Sequence[Source], launchers: Sequence[Source], forced: Value[str] | None
) -> Source:
    starters = [source.launcher for source in launchers if source.defines_world or source.problem]
    if any(launcher.sets_every_variable for launcher in starters):
        return file._replace(values=Values())
    if starters or forced or _is_for_one_of_several(file, [*own, *launchers]):
        return file._replace(values=file.values.only(ENDPOINT))
    return file


def _is_for_one_of_several(file: Source, others: Sequence[Source]) -> bool:
    """Tell whether the file describes a world of one, and the environment half of a larger one."""
    rank, size = (file.values.get(field) for field in WORLD)
    if size is None or size.text != "1" or (rank and rank.text != "0"):
        return False
    numbers = (value for source in others for value in source.values.only((*WORLD, *LOCAL)))
    return any(value.text != str(value.field.default) for value in numbers)


def _one_world(layers: Resolution) -> Resolution:
    """Take rank and size from no further out than the first source that defines a world."""
    sources = layers.sources
    last = next((i for i, source in enumerate(sources) if source.defines_world), len(sources))
    world = layers._replace(sources=sources[: last + 1])
    is_assigned = any(s.defines_world and s.kind in ("group", "assigned") for s in sources)

    def has_node_rank() -> bool:
        marked = (source for source in layers.launchers if not source.launcher.is_unmarked)
        return any(NODE_RANK in each.values and world.agrees(each) for each in marked)

    def counted(position: int, source: Source) -> Source:
        def counts(value: Value[T]) -> bool:
            if value.field in WORLD:
                return position <= last
            if value.field is NODE_RANK and source.launcher.is_plain and has_node_rank():
                return False  # NODE_RANK is no standard variable, so it overrules no launcher
            if value.field in (*LOCAL, *NODE):
                return not (is_assigned and source.kind == "dotenv") and world.agrees(source)
            return True

        return source.where(counts)

    return layers._replace(sources=[counted(*each) for each in enumerate(sources)])


def _one_job(layers: Resolution) -> Resolution:
    """The outermost job id is the one that users look up. The count is whichever restarted."""
    ids = [source.values[JOB_ID] for source in layers.sources if JOB_ID in source.values]

    def counts(_: Source, value: Value[T]) -> bool:
        if value.field is JOB_ID:
            return value is ids[-1]
        return value.field is not RESTART_COUNT or bool(value.get())

    return layers.where(counts)

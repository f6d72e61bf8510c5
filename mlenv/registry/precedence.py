"""Which source a value comes from. Pure: each step returns something new."""

from __future__ import annotations

from collections.abc import Sequence

from mlenv.core.fields import (
    IDENTITY,
    JOB,
    JOB_ID,
    LAUNCHER,
    LOCAL,
    NODE,
    NODE_RANK,
    RANK,
    RESTART_COUNT,
    STANDARD,
    WORLD,
    WORLD_SIZE,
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
from mlenv.registry.resolution import GroupNumbers, Inputs, Resolution, is_set_by_program


def apply_precedence(inputs: Inputs) -> Resolution:
    """Return the sources of this process's fields, the first of which counts."""
    group = inputs.group or inputs.parents_group
    if group is not None and group.size == 1 and not inputs.has_session:
        # A library such as vLLM makes a group of one for itself, which says nothing about the job.
        without_group = _in_order(inputs._replace(group=None, parents_group=None))
        if not _is_certainly_alone(without_group):
            return without_group._replace(has_foreign_group=True)
    return _in_order(inputs)


def _is_certainly_alone(resolution: Resolution) -> bool:
    try:
        return resolution.is_alone()
    except ConfigError:
        return False


def _in_order(inputs: Inputs) -> Resolution:
    """Apply all of precedence, in the order of docs/precedence.md."""
    # 1. The process environment: the group and the setters, then the launchers, innermost first.
    #    What an ancestor exported for another launch, or what was copied from `.env`, is left out.
    found = detect(inputs.launchers, inputs.inherited)
    inheritance = inherit(inputs.inherited, found, inputs.own_name)
    environ = inputs.inherited.without(inheritance.outdated)
    environ = without_dotenv_copies(environ, inputs, found, inheritance.valid)
    forced = _forced_launcher(inputs, found)
    own = _own_sources(inputs)
    if forced is None:
        launchers = _detected_launchers(inputs, environ, found, inheritance)
    else:
        launchers = _launchers_under(forced, inputs, environ, found, inheritance)
    launchers = [_as_inherited(source, inheritance) for source in launchers]

    # 2. `.env`, as far as the launcher leaves room for it.
    file = Source(Values(*map(inputs.from_dotenv, STANDARD)), kind="dotenv")
    dotenv = _what_is_left_to(file, own, launchers, forced)

    # The innermost of these that defines a world supplies it. Others fill in where they agree.
    resolution = Resolution(
        sources=[*own, *launchers, dotenv],
        inputs=inputs,
        inheritance=inheritance,
        own=own,
        found=found,
        forced=forced,
        launchers=launchers,
        file=file,
        dotenv=dotenv,
    )
    resolution = _one_world(resolution)
    resolution = _one_job(resolution)
    resolution = with_conflicts(resolution)

    # 3. What follows from the launcher. 4. The default: see `Resolution.value_or_default`.
    resolution = with_derived_layout(resolution)
    resolution = without_laptop_endpoint(resolution)
    return with_derived_endpoint(resolution)


# 1. The process environment


def _own_sources(inputs: Inputs) -> list[Source]:
    """Return the setters and the group. A group beats them, but a fork's copy of one does not."""
    values = Values(*map(inputs.assigned.read, STANDARD), *inputs.assigned_nodes)
    assigned = Source(values, kind="assigned", defines_world=values.has(*WORLD))
    if inputs.group:
        return [_group_source(inputs.group, values), assigned]
    if inputs.parents_group:
        return [assigned, _group_source(inputs.parents_group, Values())]
    return [assigned]


def _group_source(group: GroupNumbers, assigned: Values) -> Source:
    def value_of(field: Field[int], number: int) -> Value[int]:
        if field in assigned and assigned[field].text == str(number):
            return assigned[field]  # which tells where the number first came from
        return known(field, number, "the process group")

    values = Values(value_of(RANK, group.rank), value_of(WORLD_SIZE, group.size))
    return Source(values, kind="group", defines_world=True)


def _forced_launcher(inputs: Inputs, found: Sequence[Source]) -> Value[str] | None:
    """Return MLENV_LAUNCHER, unless it is `.env`'s and the launcher leaves nothing to that."""
    setting = inputs.setting(LAUNCHER)
    in_file = inputs.from_dotenv(LAUNCHER)
    if setting is None:
        return None
    agent = next((source.launcher for source in found if source.launcher.starts_workers), None)
    if agent and in_file and setting.text == in_file.text:
        was_inherited = inputs.at_startup().text(LAUNCHER.variable) == setting.text
        if agent.clears_settings or not was_inherited:
            return None
    names = [launcher.name for launcher in inputs.launchers]
    if setting.get() not in (*names, Launcher.name):
        raise ConfigError(f"{setting} names no launcher. Use one of {', '.join(names)} or none.")
    return setting


def _detected_launchers(
    inputs: Inputs, environ: Environment, found: Sequence[Source], inheritance: Inheritance
) -> list[Source]:
    """Return what the launchers say if none is forced."""
    # A platform would claim RANK=0 as its first pod's. It must not if the program has set it.
    plain_wins = False
    if any(may_be_first_worker(source, environ) for source in found):
        plain_wins = any(is_set_by_program(field.variable, inputs, inheritance) for field in WORLD)
    return detect(inputs.launchers, environ, plain_wins=plain_wins)


def _launchers_under(
    forced: Value[str],
    inputs: Inputs,
    environ: Environment,
    found: Sequence[Source],
    inheritance: Inheritance,
) -> list[Source]:
    """Return what the launchers say if one is forced. Those inside it keep only their job facts."""
    name = forced.get()
    forces_plain = any(each.is_plain and each.name == name for each in inputs.launchers)
    if not forces_plain:
        # Ranks and sizes in the standard variables count only if it, or mlenv, has put them there.
        kept = set(inheritance.valid)
        for source in found:
            if source.launcher.name == name:
                kept.update(value.variable for value in source.values)
        environ = environ.without(each.variable for each in IDENTITY if each.variable not in kept)

    sources = detect(inputs.launchers, environ, plain_wins=forces_plain)
    starters = [source.launcher.name for source in sources if source.defines_world]
    if name not in (Launcher.name, *starters):
        raise ConfigError(
            f"{forced} forces a launcher that did not start this process (found: "
            f"{', '.join(starters) or 'none'}). Start it with that launcher, or unset "
            "MLENV_LAUNCHER."
        )

    for position, source in enumerate(sources):
        if source.launcher.name == name:
            break
        if not source.launcher.is_plain:
            sources[position] = _only_job_facts(source)
    return sources


def _as_inherited(source: Source, inheritance: Inheritance) -> Source:
    """Correct what a launcher says by the notes of this process's ancestors."""
    if source.launcher.is_plain:
        return source._replace(values=Values(*source.values, *inheritance.nodes))
    if mark(source) in inheritance.outdated_launchers:  # it has started an ancestor, not us
        return _only_job_facts(source)
    return source


def _only_job_facts(source: Source) -> Source:
    return Source(source.values.only(JOB), source.launcher)


# 2. `.env`, and one world from all of these


def _what_is_left_to(
    file: Source, own: Sequence[Source], launchers: Sequence[Source], forced: Value[str] | None
) -> Source:
    """Return the file's values without those that are a launcher's business."""
    starters = [source.launcher for source in launchers if source.defines_world or source.problem]
    if any(launcher.sets_every_variable for launcher in starters):
        return file._replace(values=Values())
    if starters or forced or (_is_world_of_one(file) and _hints_at_several([*own, *launchers])):
        return file._replace(values=file.values.without(IDENTITY))
    return file


def _is_world_of_one(file: Source) -> bool:
    rank = file.values.get(RANK)
    size = file.values.get(WORLD_SIZE)
    return size is not None and size.text == "1" and (rank is None or rank.text == "0")


def _hints_at_several(sources: Sequence[Source]) -> bool:
    """Tell whether any rank or size differs from a lone process's."""
    numbers = (value for source in sources for value in source.values.only(IDENTITY))
    return any(value.text != str(value.field.default) for value in numbers)


def _one_world(resolution: Resolution) -> Resolution:
    """Drop the numbers that describe another world than this process's.

    Under `srun torchrun`, Slurm's rank and local rank are those of torchrun itself. So rank and
    size come from no further out than the first source that defines a world, and local and node
    numbers only from sources that agree with those.
    """
    up_to_world = []
    for source in resolution.sources:
        up_to_world.append(source)
        if source.defines_world:
            break
    world = resolution._replace(sources=up_to_world)
    has_own_world = any(source.defines_world for source in resolution.own)

    def counts(source: Source, value: Value[T]) -> bool:
        if value.field in WORLD:
            return any(source is each for each in up_to_world)
        if value.field not in (*LOCAL, *NODE):
            return True
        if value.field is NODE_RANK and source.launcher.is_plain and _launcher_numbers_nodes(world):
            return False  # NODE_RANK is no standard variable, so it overrules no launcher
        if source.kind == "dotenv" and has_own_world:
            return False
        return world.agrees(source)

    return resolution.where(counts)


def _launcher_numbers_nodes(world: Resolution) -> bool:
    """Tell whether a launcher with variables of its own gives this world's node rank."""
    marked = [source for source in world.launchers if not source.launcher.is_unmarked]
    return any(NODE_RANK in source.values and world.agrees(source) for source in marked)


def _one_job(resolution: Resolution) -> Resolution:
    """Keep the outermost job id, which users look up, and the count of whoever has restarted."""
    ids = [source.values[JOB_ID] for source in resolution.sources if JOB_ID in source.values]

    def counts(_: Source, value: Value[T]) -> bool:
        if value.field is JOB_ID:
            return value is ids[-1]
        if value.field is RESTART_COUNT:
            return value.get() != 0
        return True

    return resolution.where(counts)

"""Which source a value comes from. Pure: each step returns something new."""

from __future__ import annotations

from collections.abc import Sequence

from mlenv.core.fields import (
    ENDPOINT,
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
from mlenv.registry.dotenv_copies import find_copies
from mlenv.registry.inheritance import Note, applied, mark, read_note
from mlenv.registry.resolution import GroupNumbers, Resolution, Variables, is_set_by_program


def resolve(variables: Variables, dotenv: Values, group: GroupNumbers | None) -> Resolution:
    """Return the sources of a process's fields, in the order of docs/precedence.md.

    Args:
        variables: its environment.
        dotenv: the standard variables in its `.env`, and MLENV_LAUNCHER.
        group: what its default process group says, if it has one.
    """
    # 1. The environment: first the group and the setters, then the launchers, innermost first.
    note = read_note(variables.inherited)
    copies = find_copies(variables, dotenv, note.meant)
    as_before = {value.variable: variables.at_start.texts.get(value.variable) for value in copies}
    environ = variables.inherited.changed(as_before)  # a copy counts as the file's, in step 2
    found = detect(variables.launchers, environ)
    note = applied(note, variables.inherited, found)
    variables = variables._replace(inherited=environ)
    forced = _forced_launcher(variables, dotenv, found)
    launchers = _launchers_that_count(variables, note, found, forced)

    def with_own(own: Sequence[Source]) -> Resolution:
        # 2. `.env`, as far as the launcher leaves room for it.
        left_to_dotenv = Source(_left_to_dotenv(dotenv, own, launchers, forced), kind="dotenv")
        learnt = Resolution(
            variables=variables,
            parents_note=note,
            own=own,
            found=found,
            forced=forced,
            launchers=launchers,
            in_dotenv=dotenv,
            left_to_dotenv=left_to_dotenv,
            copies=copies,
        )
        return _completed(learnt.with_sources([*own, *launchers, left_to_dotenv]))

    assigned = variables.assigned
    setters = Source(assigned, kind="assigned", defines_world=assigned.has(*WORLD))
    if group is None:
        return with_own([setters])
    if group.size == 1 and not group.is_of_init:
        # A library such as vLLM makes a group of one for itself, which says nothing about the job.
        without_group = with_own([setters])
        if not _is_certainly_alone(without_group):
            return without_group._replace(has_foreign_group=True)
    return with_own([_group_source(group, assigned), setters])


def _completed(resolution: Resolution) -> Resolution:
    """Drop the values that do not fit together, and add those that follow from the rest."""
    resolution = _one_world(resolution)
    resolution = _one_job(resolution)
    resolution = with_conflicts(resolution)

    # 3. What follows from the launcher. 4. The default: see `Resolution.value_or_default`.
    resolution = with_derived_layout(resolution)
    resolution = without_laptop_endpoint(resolution)
    return with_derived_endpoint(resolution)


def _is_certainly_alone(resolution: Resolution) -> bool:
    try:
        return resolution.is_alone()
    except ConfigError:
        return False


# 1. The environment


def _group_source(group: GroupNumbers, assigned: Values) -> Source:
    def value_of(field: Field[int], number: int) -> Value[int]:
        if field in assigned and assigned[field].text == str(number):
            return assigned[field]  # which tells where the number first came from
        return known(field, number, "the process group")

    values = Values(value_of(RANK, group.rank), value_of(WORLD_SIZE, group.size))
    return Source(values, kind="group", defines_world=True)


def _forced_launcher(
    variables: Variables, dotenv: Values, found: Sequence[Source]
) -> Value[str] | None:
    """Return MLENV_LAUNCHER, unless it is `.env`'s and the launcher leaves nothing to that."""
    in_file = dotenv.get(LAUNCHER)
    setting = variables.inherited.read(LAUNCHER) or in_file
    if setting is None:
        return None
    agent = next((source.launcher for source in found if source.launcher.starts_workers), None)
    if agent and setting is in_file:
        return None
    if agent and agent.clears_settings and in_file and setting.text == in_file.text:
        return None  # no rank of it inherits one, so that is a parent's copy of the file
    names = [launcher.name for launcher in variables.launchers]
    if setting.get() not in (*names, Launcher.name):
        raise ConfigError(f"{setting} names no launcher. Use one of {', '.join(names)} or none.")
    return setting


def _launchers_that_count(
    variables: Variables, note: Note, found: Sequence[Source], forced: Value[str] | None
) -> list[Source]:
    """Return what the launchers say. They are asked again only if a variable must be left out."""
    environ = variables.inherited.without(note.outdated)
    # A platform would claim RANK=0 as its first pod's. It must not if the program has set it.
    plain_wins = any(may_be_first_worker(source, environ) for source in found) and any(
        is_set_by_program(field, variables, note) for field in WORLD
    )
    if forced is not None:
        found = _launchers_under(forced, variables.launchers, environ, found, note)
    elif plain_wins or note.outdated:
        found = detect(variables.launchers, environ, plain_wins=plain_wins)
    return [_as_inherited(source, note) for source in found]


def _launchers_under(
    forced: Value[str],
    launchers: Sequence[Launcher],
    environ: Environment,
    found: Sequence[Source],
    note: Note,
) -> list[Source]:
    """Return what the launchers say if one is forced. Those inside it keep only their job facts."""
    name = forced.get()
    forces_plain = any(each.is_plain and each.name == name for each in launchers)
    if not forces_plain:
        # Ranks and sizes in the standard variables count only if it, or mlenv, has put them there.
        kept = set(note.meant)
        for source in found:
            if source.launcher.name == name:
                kept.update(value.variable for value in source.values)
        environ = environ.without(each.variable for each in IDENTITY if each.variable not in kept)

    sources = detect(launchers, environ, plain_wins=forces_plain)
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


def _as_inherited(source: Source, note: Note) -> Source:
    """Correct what a launcher says by the note of this process's parent."""
    if source.launcher.is_plain and note.init:
        return source._replace(values=Values(*source.values, *note.nodes()))
    if mark(source) in note.outdated_launchers:  # it has started an ancestor, not us
        return _only_job_facts(source)
    return source


def _only_job_facts(source: Source) -> Source:
    return Source(source.values.only(JOB), source.launcher)


# 2. `.env`, and one world from all of these


def _left_to_dotenv(
    file: Values, own: Sequence[Source], launchers: Sequence[Source], forced: Value[str] | None
) -> Values:
    """Return the file's standard variables without those that are a launcher's business."""
    starters = [source.launcher for source in launchers if source.defines_world or source.problem]
    if any(launcher.sets_every_variable for launcher in starters):
        return Values()
    if starters or forced or (_is_world_of_one(file) and _hints_at_several([*own, *launchers])):
        return file.only(ENDPOINT)
    return file.only(STANDARD)


def _is_world_of_one(file: Values) -> bool:
    rank = file.get(RANK)
    size = file.get(WORLD_SIZE)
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
    world = resolution.with_sources(up_to_world)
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
    if JOB_ID not in resolution.chosen and RESTART_COUNT not in resolution.chosen:
        return resolution
    ids = [source.values[JOB_ID] for source in resolution.sources if JOB_ID in source.values]

    def counts(_: Source, value: Value[T]) -> bool:
        if value.field is JOB_ID:
            return value is ids[-1]
        if value.field is RESTART_COUNT:
            return value.get() != 0
        return True

    return resolution.where(counts)

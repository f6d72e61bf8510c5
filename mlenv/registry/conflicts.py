"""Variables that allow two readings of who this process is. Each is an error that names both.

A standard variable beside a launcher may come from a launcher inside it, or be left over from an
image or a batch script, where it is the same for every task. What the program has set itself, and
what MLENV_LAUNCHER in the environment has settled, is never in doubt.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from mlenv.core.fields import (
    IDENTITY,
    LOCAL,
    LOCAL_RANK,
    LOCAL_WORLD_SIZE,
    NODE_RANK,
    NUMBERS,
    RANK,
    WORLD,
    WORLD_SIZE,
    Field,
)
from mlenv.core.values import Environment, Value, Values, failing
from mlenv.detection.base import Source, names_one_gpu
from mlenv.errors import ConfigError
from mlenv.registry.checks import check_ranges
from mlenv.registry.resolution import Resolution


class _Conflict(NamedTuple):
    message: str
    fields: Sequence[Field[int]] = NUMBERS  # those that it leaves in doubt


def with_conflicts(resolution: Resolution) -> Resolution:
    """Make each field that is in doubt raise when it is read, unless a setter has assigned it."""
    try:
        conflicts = _conflicts(resolution)
    except ConfigError:
        return resolution  # a malformed value, which its own readers report
    if not conflicts:
        return resolution
    errors = [failing(field, each.message) for each in conflicts for field in each.fields]
    sources = list(resolution.sources)
    sources.insert(len(resolution.own), Source(Values(*errors), kind="conflict"))
    about_the_rank = (each.message for each in conflicts if RANK in each.fields)
    return resolution.with_sources(sources)._replace(conflict=next(about_the_rank, ""))


def _conflicts(resolution: Resolution) -> list[_Conflict]:
    """Return the first conflict about the world. Without one, return those about local numbers."""
    checks = (
        _copied,
        _alone_by_dotenv,
        _alone_among_nodes,
        _other_world,
        _pod_or_worker,
        _not_first,
    )
    for check in checks:
        if conflict := check(resolution):
            return [conflict]
    local = [_stray_local(resolution, field) for field in LOCAL]
    return [conflict for conflict in (*local, _outgrown_by_node(resolution)) if conflict]


def evidence_of_several(source: Source) -> Value[int] | None:
    """Return what shows that a launcher has started more ranks than this one."""
    size = source.values.get(WORLD_SIZE)
    if size:
        return size if source.defines_world and size.get() > 1 else None
    rank = source.values.get(RANK)
    if rank and rank.get() > 0 and not source.launcher.is_plain:
        return rank
    return None


def may_be_first_worker(source: Source, environ: Environment) -> bool:
    """Tell whether RANK and WORLD_SIZE fit both a platform's first pod and that pod's rank 0."""
    if not (source.explains and source.promised_ranks and environ.text(RANK.variable) == "0"):
        return False
    return environ.text(WORLD_SIZE.variable) not in (None, source.values[WORLD_SIZE].text)


def _one_world_or_tasks(source: Source) -> str:
    """Return the end of the message for a world of one under a launcher of several ranks."""
    return (
        f"although {source.launcher.name} has started several ranks, as "
        f"{evidence_of_several(source)} shows. In the job's environment, set "
        f"MLENV_LAUNCHER={source.launcher.name} for one world, or MLENV_LAUNCHER=none for "
        "independent tasks."
    )


def _copied(resolution: Resolution) -> _Conflict | None:
    """Find a rank or size that python-dotenv has copied from `.env` into a launcher's job.

    The getters could answer around it, but torch and every other library would not.
    """
    assigned = resolution.variables.assigned
    if resolution.has_group() or any(field in assigned for field in WORLD):
        return None  # the launcher no longer has the say
    for copy in resolution.copies.only([field for field in IDENTITY if field not in assigned]):
        true = resolution.value_or_default(copy.field)
        if true is None or true.text != copy.text:
            return _Conflict(
                f"{copy} has been copied into os.environ, as by python-dotenv's load_dotenv(), and "
                f"is at odds with {true or 'the job'}. Remove that line, or load the file with "
                "mlenv.load_dotenv(), which spares a launcher's variables."
            )
    return None


def _alone_by_dotenv(resolution: Resolution) -> _Conflict | None:
    """Find a laptop's MLENV_LAUNCHER=none in `.env`, which would make every task a master."""
    if not resolution.is_forced_by_dotenv():
        return None
    if not resolution.is_alone() or any(source.defines_world for source in resolution.own):
        return None
    starter = next(filter(evidence_of_several, resolution.found), None)
    if starter is None:
        return None
    ending = _one_world_or_tasks(starter)
    return _Conflict(f"{resolution.forced} makes this process a world of one, {ending}")


def _alone_among_nodes(resolution: Resolution) -> _Conflict | None:
    """Find a job of several nodes without ranks, where each node would be a world of one."""
    nodes = next((source.other_nodes for source in resolution.found if source.other_nodes), None)
    if nodes is None or _is_settled(resolution) or not resolution.is_alone():
        return None
    supplier = resolution.supplier(WORLD_SIZE)
    if supplier and supplier.kind != "dotenv" and not _unexplained(resolution, WORLD_SIZE):
        return None  # the program, or a launcher, has made this world of one
    return _Conflict(
        f"{nodes}, but no launcher has numbered its ranks. Start the script with `mlenv run` on "
        "each node, or set MLENV_LAUNCHER=none in the job's environment to run alone."
    )


def _is_settled(resolution: Resolution) -> bool:
    """Tell whether MLENV_LAUNCHER has chosen. One in `.env` may itself be left over."""
    return resolution.forced is not None and not resolution.is_forced_by_dotenv()


def _unexplained(resolution: Resolution, field: Field[int]) -> Value[int] | None:
    """Return a standard variable that wins, and that neither program nor known launcher has set."""
    supplier = resolution.supplier(field)
    if supplier is None or not supplier.launcher.is_unmarked or _is_settled(resolution):
        return None
    value = supplier.values[field]
    is_variable = resolution.variables.inherited.text(field.variable) is not None
    return value if is_variable and not resolution.is_set_by_program(field) else None


def _marked_starter(resolution: Resolution) -> Source | None:
    """Return the innermost launcher that is known by variables of its own."""
    starters = (source for source in resolution.launchers if source.defines_world or source.problem)
    return next((source for source in starters if not source.launcher.is_unmarked), None)


def _other_world(resolution: Resolution) -> _Conflict | None:
    """Check an inherited RANK and WORLD_SIZE against the launcher's."""
    starter = _marked_starter(resolution)
    if starter is None:
        return None
    suppliers = [resolution.supplier(field) for field in WORLD]
    if any(supplier and supplier.launcher.name == "lightning" for supplier in suppliers):
        return _not_lightning(resolution, starter)
    if all(supplier and supplier.launcher is not starter.launcher for supplier in suppliers):
        return _inner_world(resolution, starter)

    # Half a world cannot be a launcher's inside this one.
    for field in WORLD:
        stray = _unexplained(resolution, field)
        launched = starter.values.get(field)
        if stray and launched and stray.get() != launched.get():
            return _Conflict(_at_odds(stray, launched, starter))
    if size := _unexplained(resolution, WORLD_SIZE):  # for a launcher that gives none
        try:
            check_ranges(Values(starter.values.get(RANK), size))
        except ConfigError as error:
            return _Conflict(starter.problem or str(error))
    return None


def _inner_world(resolution: Resolution, starter: Source) -> _Conflict | None:
    """Check whether RANK and WORLD_SIZE can come from a launcher inside each of `starter`'s tasks.

    That would make a world at least as large, in which no rank is below its task's number.
    """
    rank = _unexplained(resolution, RANK)
    size = _unexplained(resolution, WORLD_SIZE)
    task = starter.values.get(RANK)
    tasks = starter.values.get(WORLD_SIZE)
    if task is None or not evidence_of_several(starter):
        return None
    if size and size.get() == 1:
        stated = f"{resolution.value(RANK)} and {size}"
        return _Conflict(
            f"{stated} make this process a world of one, {_one_world_or_tasks(starter)}"
        )
    if rank is None:
        return None
    if tasks and tasks.get() == resolution.get(WORLD_SIZE):
        is_at_odds = rank.get() != task.get()
        return _Conflict(_at_odds(rank, task, starter)) if is_at_odds else None
    if size and tasks and size.get() < tasks.get():
        return _Conflict(_at_odds(size, tasks, starter))
    if size and rank.get() < task.get():
        return _Conflict(_at_odds(rank, task, starter))
    return None


def _not_lightning(resolution: Resolution, starter: Source) -> _Conflict | None:
    """Find a batch script's NODE_RANK, LOCAL_RANK and WORLD_SIZE, which look like Lightning's."""
    stray = _unexplained(resolution, LOCAL_RANK)
    launched = starter.values.get(LOCAL_RANK)
    size = _unexplained(resolution, WORLD_SIZE)
    if stray is None or size is None or not evidence_of_several(starter):
        return None
    if size.get() == 1:
        return _Conflict(
            f"{size} makes this process a world of one, {_one_world_or_tasks(starter)}"
        )
    if launched is None or not resolution.agrees(starter, [WORLD_SIZE]):
        return None
    if not starter.per_node:
        return _Conflict(_at_odds(stray, launched, starter))
    # Lightning's local rank 0 is the first process, which sets these variables itself.
    node = resolution.value(NODE_RANK)
    platforms = starter.values[NODE_RANK]
    if node and stray.get() == 0 and node.get() != platforms.get():
        return _Conflict(_at_odds(node, platforms, starter))
    return None


def _pod_or_worker(resolution: Resolution) -> _Conflict | None:
    """Find a RANK=0 that may be a platform's first pod, or the first worker in that pod."""
    platform = resolution.supplier(WORLD_SIZE)
    environ = resolution.variables.inherited
    if resolution.forced or platform is None or not may_be_first_worker(platform, environ):
        return None
    return _Conflict(
        f"{environ.read(WORLD_SIZE)} counts the ranks that {platform.promised_ranks} promises, and "
        "this process may be the first pod's only one, or its first worker. Start the script with "
        "`mlenv run` or torchrun, or set LOCAL_RANK in each worker. For one process on each node, "
        f"set MLENV_LAUNCHER={platform.launcher.name}.",
        (WORLD_SIZE, LOCAL_WORLD_SIZE),
    )


def _not_first(resolution: Resolution) -> _Conflict | None:
    """Find a RANK=0 on a process that is not the first of the first node.

    Lightning's launcher sets no RANK, so its processes would all keep an image's.
    """
    rank = _unexplained(resolution, RANK)
    node = resolution.variables.inherited.read(NODE_RANK)
    local_rank = resolution.variables.inherited.read(LOCAL_RANK)
    if not (rank and node and local_rank) or rank.get() != 0 or resolution.is_alone():
        return None
    if node.get() == 0 and local_rank.get() == 0:
        return None
    return _Conflict(
        f"{rank} is at odds with {node} and {local_rank}. If it is left over from an image or a "
        "batch script, unset RANK. If each process gets its own, set MLENV_LAUNCHER=env."
    )


def _stray_local(resolution: Resolution, field: Field[int]) -> _Conflict | None:
    """Find a local number that differs from the launcher's.

    For example, `export LOCAL_RANK=$SLURM_LOCALID` in a batch script is 0 for every task.
    """
    starter = _marked_starter(resolution)
    stray = _unexplained(resolution, field)
    launched = starter.values.get(field) if starter else None
    if not (starter and stray and launched) or not resolution.agrees(starter):
        return None
    supplier = resolution.supplier(RANK)
    if starter.per_node and (supplier is None or supplier.launcher is not starter.launcher):
        return None  # a launcher inside may have as many ranks as the platform has nodes
    # A wrapper that shows each rank one GPU also makes it the first and only one on its node.
    is_wrappers = stray.get() == field.default and names_one_gpu(resolution.variables.inherited)
    if is_wrappers or stray.get() == launched.get():
        return None
    return _Conflict(_at_odds(stray, launched, starter), [field])


def _outgrown_by_node(resolution: Resolution) -> _Conflict | None:
    """Find a local world size that cannot be that of the group which somebody has made.

    The world may have shrunk. LOCAL_RANK still counts, which some frameworks use for the GPU.
    """
    if not resolution.has_group():
        return None
    size = resolution.value(LOCAL_WORLD_SIZE)
    try:
        check_ranges(Values(size, resolution.value(WORLD_SIZE)))
        check_ranges(Values(size, resolution.value(LOCAL_RANK)))
    except ConfigError as error:
        return _Conflict(str(error), [LOCAL_WORLD_SIZE])
    return None


def _at_odds(stray: Value[int], launched: Value[int], starter: Source) -> str:
    return (
        f"{stray} is at odds with {launched}. If it is left over from an image or a batch script, "
        f"unset {stray.variable} or set MLENV_LAUNCHER={starter.launcher.name}. If each process "
        "gets its own, set MLENV_LAUNCHER=env beside RANK and WORLD_SIZE. For independent tasks, "
        "set MLENV_LAUNCHER=none. Do so in the job's environment, not in .env."
    )

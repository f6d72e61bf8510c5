"""Checks on several fields together, which `topology()`, `init()` and the setters make."""

from __future__ import annotations

import contextlib

from mlenv.core import fields
from mlenv.core.values import Values
from mlenv.errors import ConfigError
from mlenv.registry.resolution import Resolution

# Pairs of an index and the count that it must be below.
_BELOW = (
    (fields.RANK, fields.WORLD_SIZE),
    (fields.LOCAL_RANK, fields.LOCAL_WORLD_SIZE),
    (fields.LOCAL_RANK, fields.WORLD_SIZE),
    (fields.NODE_RANK, fields.NUM_NODES),
)


def checked_values(resolution: Resolution) -> Values:
    """Return the topology's values, each well-formed and at odds with no other."""
    values = Values(*map(resolution.value_or_default, fields.TOPOLOGY))
    for value in values:
        value.get()  # which raises if it is malformed
    _check_rank_fits_world(resolution)
    check_ranges(values)
    return values


def sound_values(resolution: Resolution) -> Values:
    """Return the topology's values without those whose getters raise."""
    values = []
    for field in fields.TOPOLOGY:
        with contextlib.suppress(ConfigError):
            if value := resolution.value_or_default(field):
                value.get()
                values.append(value)
    return Values(*values)


def check_ranges(values: Values) -> None:
    """Refuse a rank that is outside its world, and a node that is larger than the world."""
    for index, count in _BELOW:
        if values.has(index, count) and values[index].get() >= values[count].get():
            raise ConfigError(
                f"{values[index]} must be below {values[count]}, since counting starts at 0. "
                "Correct one of them."
            )
    local = values.get(fields.LOCAL_WORLD_SIZE)
    world = values.get(fields.WORLD_SIZE)
    if local and world and local.get() > world.get():
        raise ConfigError(f"{local} must not exceed {world}. Correct one of them.")


def _check_rank_fits_world(resolution: Resolution) -> None:
    """Refuse a launcher's rank in a world of another size, where it means nothing."""
    supplier = resolution.supplier(fields.RANK)
    if supplier is None or supplier.kind != "launcher" or not supplier.defines_world:
        return
    if not resolution.agrees(supplier, [fields.WORLD_SIZE]):
        size = resolution.value(fields.WORLD_SIZE)
        launched = supplier.values[fields.WORLD_SIZE]
        raise ConfigError(
            f"{size} is at odds with {launched}, set by the launcher that supplies the rank "
            f"({supplier.launcher.name}). Leave WORLD_SIZE unset, or set RANK along with it."
        )


def check_launcher(resolution: Resolution) -> None:
    """Refuse a rank whose launcher has left too few of its variables."""
    supplier = resolution.supplier(fields.RANK)
    if supplier and supplier.problem:
        raise ConfigError(supplier.problem)


def check_group(resolution: Resolution, call: str) -> None:
    """Refuse to work with a default group that holds only this process of a job of several."""
    if resolution.has_foreign_group:
        several = resolution.value(fields.WORLD_SIZE) or resolution.value(fields.RANK)
        raise ConfigError(
            f"{call} finds a default process group of one, as some libraries make for themselves, "
            f"but {several} shows a job of several ranks. Call init() before that library starts, "
            "or set MLENV_LAUNCHER=none for independent tasks."
        )


def check_complete(values: Values, resolution: Resolution) -> None:
    """Refuse a rank or a world size that could only be guessed."""
    check_launcher(resolution)
    if fields.WORLD_SIZE in values and fields.RANK not in values:
        raise ConfigError(
            f"{values[fields.WORLD_SIZE]} is set, but nothing supplies the rank. Set RANK for each "
            "process, start them with a launcher, or unset WORLD_SIZE to run alone."
        )
    starter = resolution.starter()
    can_be_asked = starter is not None and starter.protocol == "pmi"
    if fields.WORLD_SIZE not in values and not can_be_asked:
        hints = " and ".join(map(str, values.only(fields.NUMBERS)))
        raise ConfigError(
            f"{hints}: this process is one of several, but nothing supplies the world size. "
            f"Set {'WORLD_SIZE' if starter else 'RANK and WORLD_SIZE'}, or set "
            "MLENV_LAUNCHER=none to run alone."
        )
    supplier = resolution.supplier(fields.RANK)
    if supplier and supplier.promised_ranks and supplier.promised_ranks.get() > 1:
        promised = supplier.promised_ranks
        raise ConfigError(
            f"{promised} promises {promised.get()} ranks on each node, but "
            f"{supplier.launcher.name} starts only one process there. Start the script with "
            "`mlenv run` or torchrun, or set the job's processes per node to 1."
        )

"""Values that win by the rules, but are probably not what the user meant."""

from __future__ import annotations

import contextlib
from collections.abc import Collection, Iterator

from mlenv.core.fields import ENDPOINT, LAUNCHER, LOCAL, NUMBERS, RANK, WORLD_SIZE, AnyField, T
from mlenv.core.values import Value
from mlenv.errors import ConfigError
from mlenv.launchers.base import Launcher, Source
from mlenv.registry.dotenv_file import Dotenv
from mlenv.registry.precedence import is_laptop_only
from mlenv.registry.resolution import Resolution

_Warnings = Iterator[tuple[str, Collection[AnyField]]]  # each with the fields that it is about


def about_dotenv(dotenv: Dotenv, declared: Collection[str]) -> list[str]:
    """Return what every reader should hear."""
    return [
        *dotenv.warnings,
        *(
            f"{source} seems meant to set {key}, but does not. Write {key}=value on a line of "
            "its own."
            for key, source in dotenv.missed(declared)
        ),
    ]


def about_fields(resolution: Resolution, fields: Collection[AnyField]) -> list[str]:
    """Return what a reader of `fields` should hear."""
    messages: list[str] = []
    for check in (_launcher_in_dotenv, _world_of_one, _stray_rank, _stray_locals, _loopback):
        with contextlib.suppress(ConfigError):  # the readers of that value report it
            messages += (text for text, about in check(resolution) if set(about) & set(fields))
    return messages


def about_being_alone(resolution: Resolution) -> list[str]:
    """Return what a process should be told that is alone without anyone having said so."""
    if resolution.launcher()[0] != Launcher.name or not resolution.is_alone():
        return []
    return [source.advice for source in resolution.launchers if source.advice]


def ignoring_loopback(value: Value[T]) -> str:
    return (
        f"ignoring {value}: this job spans several nodes, which cannot meet on loopback. "
        "Remove the line to silence this."
    )


def _evidence_of_several(source: Source) -> Value[int] | None:
    """Return what shows that a launcher has started more ranks than this one."""
    size, rank = source.values.get(WORLD_SIZE), source.values.get(RANK)
    if size:
        return size if source.defines_world and size.get() > 1 else None
    return rank if rank and rank.get() > 0 and not source.launcher.is_plain else None


def _launcher_in_dotenv(resolution: Resolution) -> _Warnings:
    inputs = resolution.inputs
    setting, in_file = inputs.setting(LAUNCHER), inputs.from_dotenv(LAUNCHER)
    source = next(filter(_evidence_of_several, resolution.found), None)
    if not (source and setting and in_file and setting.text == in_file.text) or source.is_private:
        return
    started = f"{source.launcher.name} has started several ranks"
    started += f", as {_evidence_of_several(source)} shows"
    if resolution.forced is None:
        named = [each for each in inputs.launchers if each.name == in_file.get()]
        if not (named and named[0].table.get(RANK) == RANK.variable):  # which gives the same ranks
            yield f"ignoring {in_file}: {started}. Remove the line.", NUMBERS
    elif in_file.get() == Launcher.name and resolution.is_alone():
        yield (
            f"{in_file} makes this process a world of one, although {started}. Remove the line; "
            "for independent tasks, set the variable in the job's environment instead.",
            NUMBERS,
        )


def _is_unexplained(resolution: Resolution, field: AnyField) -> bool:
    """Tell whether a standard variable wins that neither mlenv nor a known launcher has set."""
    supplier = resolution.supplier(field)
    is_plain = supplier is not None and supplier.launcher.is_plain
    return is_plain and not resolution.forced and field.variable not in resolution.inheritance.valid


def _world_of_one(resolution: Resolution) -> _Warnings:
    """Container images set RANK=0 and WORLD_SIZE=1."""
    if not (_is_unexplained(resolution, WORLD_SIZE) and _is_unexplained(resolution, RANK)):
        return
    outer = next(filter(_evidence_of_several, resolution.launchers), None)
    if outer and resolution.is_alone():
        yield (
            f"{resolution.value(RANK)} and {resolution.value(WORLD_SIZE)} make this process a "
            f"world of one, although {outer.launcher.name} has started several ranks, as "
            f"{_evidence_of_several(outer)} shows. Set MLENV_LAUNCHER={outer.launcher.name} for "
            "one world, or MLENV_LAUNCHER=none for independent tasks.",
            NUMBERS,
        )


def _overriding(winner: Value[int], launched: Value[int]) -> str:
    variable = winner.field.variable
    return f"{winner} overrides {launched}. Unset {variable} unless each process gets its own."


def _stray_rank(resolution: Resolution) -> _Warnings:
    supplier, rank = resolution.supplier(RANK), resolution.value(RANK)
    starter = next((source for source in resolution.launchers if source.defines_world), None)
    launched = starter.values.get(RANK) if starter else None
    is_plain = supplier is not None and supplier.launcher.is_plain
    if is_plain and rank and launched and launched.text != str(rank.get()):
        yield _overriding(rank, launched), [RANK]


def _stray_locals(resolution: Resolution) -> _Warnings:
    """`export LOCAL_RANK=$SLURM_LOCALID` in a batch script is 0 for every task."""
    outer = (s for s in resolution.launchers if s.defines_world and not s.launcher.is_plain)
    starter = next(outer, None)
    if starter is None or starter.per_node or not resolution.agrees(starter):
        return
    for field in LOCAL:
        winner, launched = resolution.value(field), starter.values.get(field)
        is_stray = _is_unexplained(resolution, field)
        if is_stray and winner and launched and launched.get() != winner.get():
            yield _overriding(winner, launched), [field]


def _loopback(resolution: Resolution) -> _Warnings:
    for value in resolution.dotenv.values.only(ENDPOINT):
        if resolution.supplier(value.field) is None and is_laptop_only(value, resolution):
            yield ignoring_loopback(value), [value.field]

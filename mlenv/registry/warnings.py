"""What was passed over on the way to the right values. Getters never warn; `init()` does."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator

from mlenv.core.fields import ENDPOINT, LAUNCHER, RANK, T
from mlenv.core.values import Value
from mlenv.detection.base import Launcher
from mlenv.errors import ConfigError
from mlenv.registry.conflicts import evidence_of_several
from mlenv.registry.current import Current
from mlenv.registry.derived import is_laptop_only
from mlenv.registry.resolution import Resolution


def about_dotenv(now: Current) -> list[str]:
    """Return a warning for each file, and each of its lines, that does not count in this job."""
    resolution = now.resolution
    messages = now.dotenv.warnings()
    for check in (_ignored_launcher, _ignored_loopback):
        with contextlib.suppress(ConfigError):  # the readers of that value report it
            messages += check(resolution)
    return messages


def about_being_alone(resolution: Resolution) -> list[str]:
    """Return what a process should be told that is alone without anyone having said so."""
    if resolution.launcher_name() != Launcher.name or not resolution.is_alone():
        return []
    return [source.advice for source in resolution.launchers if source.advice]


def ignoring_loopback(value: Value[T]) -> str:
    return (
        f"ignoring {value}: this job spans several nodes, which cannot meet on loopback. "
        "Remove the line to silence this."
    )


def _ignored_launcher(resolution: Resolution) -> Iterator[str]:
    """Warn of the file's MLENV_LAUNCHER, if following it would have given other ranks."""
    in_file = resolution.in_dotenv.get(LAUNCHER)
    if in_file is None or resolution.forced:
        return
    source = next(filter(evidence_of_several, resolution.found), None)
    if source is None or source.is_private:
        return
    launchers = resolution.variables.launchers
    named = next((each for each in launchers if each.name == in_file.get()), None)
    gives_same_ranks = named is not None and named.table.get(RANK) == RANK.variable
    if not gives_same_ranks:
        yield (
            f"ignoring {in_file}: {source.launcher.name} has started several ranks, as "
            f"{evidence_of_several(source)} shows. Remove the line."
        )


def _ignored_loopback(resolution: Resolution) -> Iterator[str]:
    for value in resolution.left_to_dotenv.values.only(ENDPOINT):
        if resolution.supplier(value.field) is None and is_laptop_only(value, resolution):
            yield ignoring_loopback(value)

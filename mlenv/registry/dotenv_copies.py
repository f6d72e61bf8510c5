"""Undoing python-dotenv's own `load_dotenv()`, as far as the standard variables go.

Many programs call it, and it copies `.env` into `os.environ` without leaving a trace. A file from a
laptop, with RANK=0 and WORLD_SIZE=1, would then pass for a launcher's variables, and make every
task of a job a world of one. With `override=True` it even replaces the variables of torchrun.

So a standard variable that has the same text as the file's is taken for a copy, and removed: the
file still supplies it, at the file's place in precedence. That alone would be wrong, because a
launcher's value can equal the file's by chance. Every job has a rank 0. Two things tell the cases
apart: the variables that the process started with, and whether a launcher has set the others.
"""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence

from mlenv.core.fields import IDENTITY, INIT_METHOD, STANDARD, WORLD
from mlenv.core.values import Environment, Value
from mlenv.detection.base import Launcher, Source
from mlenv.errors import ConfigError
from mlenv.registry.resolution import Inputs

_Suspects = Mapping[str, Value[object]]  # by variable: the file's value, which the variable equals


def without_dotenv_copies(
    environ: Environment, inputs: Inputs, found: Sequence[Source], from_ancestors: Collection[str]
) -> Environment:
    """Return `environ` as it was before the program copied `.env` into it.

    Args:
        environ: the inherited variables.
        inputs: tells the file's values, and the variables that the process started with.
        found: the launchers that are present.
        from_ancestors: the variables that mlenv wrote in an ancestor, which are no copies.
    """
    suspects = _equal_to_file(environ, inputs, from_ancestors)
    if not suspects:
        return environ
    # Torchrun or `mlenv run`, if one of them has started this process.
    agent = next((source.launcher for source in found if source.launcher.sets_every_variable), None)

    # 1. If the process started as a rank, it gets back whatever a copy has replaced.
    at_startup = inputs.at_startup().texts
    recovered = {}
    if all(at_startup.get(field.variable) for field in WORLD):
        for variable, value in suspects.items():
            if _is_set_by_launchers(variable, agent) and at_startup.get(variable) != value.text:
                recovered[variable] = at_startup.get(variable)
    elif agent is not None:
        _refuse_overwritten(agent, environ, suspects)
    environ = environ.changed(recovered)

    # 2. The rest are copies, but for those that a launcher has set to the same text.
    copies = [variable for variable in suspects if variable not in recovered]
    if agent is not None or _shows_a_launcher(environ, copies):
        copies = [variable for variable in copies if not _is_set_by_launchers(variable, agent)]
    return environ.without(copies)


def _equal_to_file(
    environ: Environment, inputs: Inputs, from_ancestors: Collection[str]
) -> _Suspects:
    suspects = {}
    for field in STANDARD:
        in_file = inputs.from_dotenv(field)
        if in_file is None or field.variable in from_ancestors:
            continue
        if environ.text(field.variable) == in_file.text:
            suspects[field.variable] = in_file
    return suspects


def _is_set_by_launchers(variable: str, agent: Launcher | None) -> bool:
    """Tell whether a launcher sets `variable`. An agent sets the master's address and port too."""
    if agent is not None:
        return variable != INIT_METHOD.variable
    return any(variable == field.variable for field in IDENTITY)


def _shows_a_launcher(environ: Environment, copies: Collection[str]) -> bool:
    """Tell whether RANK or WORLD_SIZE is set, and cannot have come from the file."""
    return any(environ.text(field.variable) and field.variable not in copies for field in WORLD)


def _refuse_overwritten(agent: Launcher, environ: Environment, suspects: _Suspects) -> None:
    """Raise if a copy has replaced a variable that cannot be recovered, as outside Linux."""
    for variable, duplicate in agent.copies.items():
        original = environ.text(duplicate)
        if variable in suspects and original not in (None, suspects[variable].text):
            raise ConfigError(
                f"{suspects[variable]} has overwritten {agent.name}'s {variable} "
                f"({duplicate}={original}). Remove that line, or load the file with "
                "mlenv.load_dotenv(), which spares a launcher's variables."
            )

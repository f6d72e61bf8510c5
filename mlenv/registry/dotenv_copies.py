"""Undoing python-dotenv's own `load_dotenv()`."""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence

from mlenv.core.fields import (
    INIT_METHOD,
    LOCAL,
    STANDARD,
    WORLD,
)
from mlenv.core.values import Environment, Value
from mlenv.detection.base import Launcher, Source
from mlenv.errors import ConfigError
from mlenv.registry.resolution import Inputs

_WORLD = {field.variable for field in WORLD}
_IDENTITY = _WORLD | {field.variable for field in LOCAL}


def without_dotenv_copies(
    environ: Environment, inputs: Inputs, found: Sequence[Source], from_ancestors: Collection[str]
) -> Environment:
    """Remove the copies, so that they count as the file's, and recover what they overwrote."""
    copies = {
        value.variable: value
        for value in filter(None, map(inputs.from_dotenv, STANDARD))
        if environ.text(value.variable) == value.text and value.variable not in from_ancestors
    }
    if not copies:
        return environ
    agent = next((s.launcher for s in found if s.launcher.sets_every_variable), None)
    launchers_own = copies.keys() - {INIT_METHOD.variable} if agent else copies.keys() & _IDENTITY
    startup, recovered = inputs.at_startup().texts, {}
    if all(map(startup.get, _WORLD)):
        recovered = {n: startup.get(n) for n in launchers_own if startup.get(n) != copies[n].text}
    elif agent:
        _refuse_overwritten(agent, environ, copies)
    environ = environ.changed(recovered)
    removed = copies.keys() - recovered.keys()
    # A launcher's value may equal the file's by chance: every job has a rank 0.
    if agent or any(map(environ.text, _WORLD - removed)):
        removed -= launchers_own
    return environ.without(removed)


def _refuse_overwritten(
    agent: Launcher, environ: Environment, copies: Mapping[str, Value[object]]
) -> None:
    for name, second in agent.copies.items():
        if name in copies and environ.text(second) not in (None, copies[name].text):
            raise ConfigError(
                f"{copies[name]} has overwritten {agent.name}'s {name} "
                f"({second}={environ.text(second)}). Remove that line, or load the file with "
                "mlenv.load_dotenv(), which spares a launcher's variables."
            )

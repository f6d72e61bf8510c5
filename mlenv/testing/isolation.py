"""A registry that knows nothing of the process's launcher, its `.env` or earlier tests."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Iterator, Mapping

from mlenv.core.fields import DOTENV, SETTINGS
from mlenv.registry import inheritance
from mlenv.registry.setters import before_init
from mlenv.registry.state import held, state


@contextlib.contextmanager
def isolated(variables: Mapping[str, str | None]) -> Iterator[None]:
    """Leave only `variables` of all that mlenv reads, and put everything back afterwards."""
    with before_init("A clean registry"):
        before = state.snapshot()
        data = before.data
        hidden = {inheritance.VARIABLE, *(field.variable for field in SETTINGS)}
        hidden |= {name for name in os.environ if name.startswith("MLENV_")}
        hidden |= {name for launcher in data.launchers for name in launcher.variables()}
        assigned = held(data.writes, os.environ)
        changes = {
            name: write.previous for name, write in assigned.items() if name in data.declared
        }
        changes |= {**dict.fromkeys(hidden), DOTENV.variable: "", **variables}
        state.start_afresh(changes, import_directory=None)
    try:
        yield
    finally:
        from mlenv.runtime.session import reset, shutdown

        shutdown()
        reset()
        state.restore(before, changes)

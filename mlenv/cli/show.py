"""`mlenv show`: each value with its source, as text or as JSON."""

from __future__ import annotations

import contextlib
import dataclasses
import importlib
import json
import os
import runpy
import sys
from collections.abc import Sequence

from mlenv.core.secrets import mask
from mlenv.registry.explain import render, report
from mlenv.registry.state import state


def main(modules: Sequence[str], *, as_json: bool) -> int:
    """Print the report after importing `modules`, and return the exit status."""
    if script := next(filter(_is_file, modules), None):
        state.act_for(script)
    problems = [problem for problem in map(_load, modules) if problem]
    result = report()
    result.errors[:0] = map(mask, problems)
    # One write, so that the reports of ranks that share a terminal do not interleave.
    text = json.dumps(dataclasses.asdict(result)) if as_json else render(result)
    sys.stdout.write(text + "\n")
    return 1 if result.errors else 0


def _is_file(module: str) -> bool:
    return module.endswith(".py") and os.path.isfile(module)


def _load(module: str) -> str | None:
    """Import a module, or a file as if it were one. Return what went wrong."""
    is_file = _is_file(module)
    sys.path.insert(0, os.path.dirname(os.path.abspath(module)) if is_file else os.getcwd())
    sys.argv[1:] = []  # they are not the module's
    try:
        with contextlib.redirect_stdout(sys.stderr):  # or its prints would break the JSON
            if is_file:
                runpy.run_path(module)
            else:
                importlib.import_module(module)
    except (Exception, SystemExit) as error:
        return f"--import {module} failed: {type(error).__name__}: {error}"
    return None

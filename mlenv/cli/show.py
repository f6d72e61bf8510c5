"""`mlenv show`."""

import contextlib
import dataclasses
import importlib
import json
import os
import runpy
import sys
from argparse import Namespace

from mlenv.registry.explain import render, report


def main(options: Namespace) -> int:
    problems = list(filter(None, map(_load, options.modules)))
    result = report()
    result.errors[:0] = problems
    # One write, so that the reports of ranks that share a terminal do not interleave.
    text = json.dumps(dataclasses.asdict(result)) if options.json else render(result)
    sys.stdout.write(text + "\n")
    return 1 if result.errors else 0


def _load(module: str) -> str | None:
    """Import a module, or a file as if it were one. Return what went wrong."""
    is_file = module.endswith(".py") and os.path.isfile(module)
    sys.path.insert(0, os.path.dirname(os.path.abspath(module)) if is_file else os.getcwd())
    sys.argv[1:] = []  # they are not the module's
    try:
        with contextlib.redirect_stdout(sys.stderr):  # or its prints would break the JSON
            runpy.run_path(module) if is_file else importlib.import_module(module)
    except (Exception, SystemExit) as error:
        return f"--import {module} failed: {type(error).__name__}: {error}"
    return None

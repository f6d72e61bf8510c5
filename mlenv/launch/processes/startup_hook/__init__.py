"""Brings the watch, and the note of how a script has ended, into a plain `python`.

Python imports `sitecustomize` when it starts, so this folder goes in front of `PYTHONPATH`, and the
one here takes it out again. A `.pth` file would run in every Python, in a job or not.
"""

from __future__ import annotations

import os
from collections.abc import Mapping

from mlenv.core.values import Environment
from mlenv.launch.processes import system
from mlenv.launch.processes.folder import STACK, Folder
from mlenv.launch.processes.startup_hook.sitecustomize import FOLDER, NOTES, STACKS
from mlenv.runtime.options import LIMIT_FIELDS


def for_script(environ: Mapping[str, str], folder: Folder, index: int) -> dict[str, str]:
    """Return the variables that give a rank's Python the hook."""
    return {
        "PYTHONPATH": _with_hook(environ.get("PYTHONPATH")),
        NOTES: f"{index} {folder.path}",
        STACKS: f"{int(system.STACK_SIGNAL or 0)} {folder.file(STACK, index)}",
    }


def for_program(environ: Mapping[str, str]) -> dict[str, str]:
    """Return the variables that have the Pythons watched which a program starts.

    The program can see them, so they are only for a user who has set one of the watch's times.
    """
    if not any(Environment(environ).read(field) for field in LIMIT_FIELDS):
        return {}
    return {"PYTHONPATH": _with_hook(environ.get("PYTHONPATH"))}


def _with_hook(path: str | None) -> str:
    if path is None:
        return FOLDER
    # An empty entry would mean the working directory, so the folder stands in for an empty path.
    return f"{FOLDER}{os.pathsep}{path or FOLDER}"

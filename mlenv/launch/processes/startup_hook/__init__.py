"""Brings the watch into a Python that a program starts, as under `--no-python wrapper.sh`.

The problem: such a rank is a new interpreter, which runs no code of mlenv's unless its script does.

What does not work: a `.pth` file would run in every Python of the environment, in a job or not.

The solution: Python imports `sitecustomize` when it starts, so this folder goes in front of
`PYTHONPATH`. A wrapper can tell that from torchrun, so it is done only for a user who has set one
of the watch's times. The script itself gets `PYTHONPATH` as it was.
"""

from __future__ import annotations

import os

from mlenv.core import process
from mlenv.runtime.options import LIMIT_FIELDS, limits_from


def install() -> None:
    """Have the Pythons that this process starts watched, if the environment asks for that.

    Raises:
        ConfigError: One of the watch's times is malformed.
    """
    environ = process.environment()
    if not any(environ.read(field) for field in LIMIT_FIELDS):
        return
    limits_from(environ.read)  # Python would print an error of the hook's, and go on
    folders = [os.path.dirname(__file__)]
    if earlier := os.environ.get("PYTHONPATH"):
        folders.append(earlier)
    os.environ["PYTHONPATH"] = os.pathsep.join(folders)

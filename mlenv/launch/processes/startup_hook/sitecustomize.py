"""Python imports this when it starts. That may be any Python 3, with or without mlenv."""

import importlib
import os
import sys

_FOLDER = os.path.dirname(__file__)


def _leave_the_paths() -> None:
    sys.path[:] = [each for each in sys.path if each != _FOLDER]
    folders = os.environ.pop("PYTHONPATH", "").split(os.pathsep)
    others = [each for each in folders if each != _FOLDER]
    if others:
        os.environ["PYTHONPATH"] = os.pathsep.join(others)


def _watch() -> None:
    try:
        from mlenv.job.observer import watch_this_process
    except ImportError:
        return
    watch_this_process()


def _run_the_hidden_hook() -> None:
    """Import the `sitecustomize` that Python would have found without this one."""
    this_module = sys.modules.pop(__name__)
    try:
        importlib.import_module(__name__)
    finally:  # Python takes an ImportError here to mean that there is none
        sys.modules.setdefault(__name__, this_module)


if __name__ == "sitecustomize":
    _leave_the_paths()
    _watch()
    _run_the_hidden_hook()

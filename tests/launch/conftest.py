import os

import pytest
from launch.helpers import PROGRAMS


@pytest.fixture(autouse=True)
def buffered(isolated):
    """As most users have it, and as is harder on the launcher."""
    os.environ.pop("PYTHONUNBUFFERED", None)


@pytest.fixture
def run(processes):
    """Starts a file of programs/, or an absolute path, on two ranks unless a flag says otherwise.

    `method="fork"` spares a test of many cases the import of torch.
    """

    def start(program, *flags, method=None, arguments=(), **options):
        flags = (*flags, f"--start-method={method}") if method else flags
        words = ("mlenv", "run", "-n2", *flags, PROGRAMS / program, *arguments)
        return processes.start(*words, **options)

    return start

"""What the tests of `mlenv run` share."""

import os
import re
import sys
from pathlib import Path

from support import eventually

PROGRAMS = Path(__file__).parent / "programs"
METHODS = ["forkserver", "spawn", "fork"]


def ranks_of(job, count=2):
    """Wait until that many ranks have printed their process ids."""
    return eventually(
        lambda: len(pids := re.findall(r"pid (\d+)", job.output)) >= count and list(map(int, pids))
    )


def status_of(pid):
    """Return a process's state, its parent, and so on."""
    return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()


def family(pid):
    children = [path.read_text() for path in Path(f"/proc/{pid}/task").glob("*/children")]
    return [pid, *(each for child in " ".join(children).split() for each in family(int(child)))]


def signal_ancestor(pid, number):
    """Signal a launcher that was found by counting parents. A miscount must harm nothing else."""
    assert pid != os.getpid()
    assert os.path.samefile(f"/proc/{pid}/exe", sys.executable), f"{pid} is no Python"
    assert os.path.samefile(f"/proc/{pid}/cwd", "."), f"{pid} does not belong to this test"
    os.kill(pid, number)

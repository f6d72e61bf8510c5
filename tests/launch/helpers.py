"""What the tests of `mlenv run` share."""

import contextlib
import re
from pathlib import Path

from support import eventually

PROGRAMS = Path(__file__).parent / "programs"
METHODS = ["forkserver", "spawn", "fork"]


def ranks_of(job, count=2):
    """Wait until that many ranks have printed their process ids. Never signal one of these."""
    eventually(lambda: len(re.findall(r"pid \d+", job.output)) >= count)
    return [int(pid) for pid in re.findall(r"pid (\d+)", job.output)]


def status_of(pid):
    """Return a process's state, its parent, and so on."""
    return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()


def family(pid):
    """Return a process and all below it, parents first."""
    found = [pid]
    for children in Path(f"/proc/{pid}/task").glob("*/children"):
        for child in children.read_text().split():
            found += family(int(child))
    return found


def signal_members(job, pids, number):
    """Signal those of `pids` that are `job`, which the test has started, or below it.

    psutil checks a process's start time, so a stranger that gets a freed id is never hit.
    """
    import psutil  # which `./dev gpu` does without

    leader = psutil.Process(job.pid)
    members = {each.pid: each for each in (leader, *leader.children(recursive=True))}
    for pid in pids:
        if pid in members:
            with contextlib.suppress(psutil.NoSuchProcess):  # an earlier one's death has ended it
                members[pid].send_signal(number)

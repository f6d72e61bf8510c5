"""Lets the threads of C libraries finish their work before Python's exit.

The problem: gloo's thread wakes the caller of a collective first, and frees its tensors after,
for which it needs the GIL. On a busy machine the program can end in between. Python then ends the
thread inside a C++ destructor, and a job that has succeeded dies of SIGABRT with "terminate called
without an active exception".

What does not work: destroying the group, which joins that thread only if no model still holds it.
Nor does a pause of a fixed length, which is too short on a busy machine and wasted on an idle one.

The solution: Linux tells which threads want to run. Wait, without the GIL, until none does.
"""

from __future__ import annotations

import os
import threading
import time

from mlenv.core.process import task_state
from mlenv.core.waiting import poll

_LONGEST_WAIT = 2.0
_TASKS = "/proc/self/task"


def wait_for_native_threads() -> None:
    """Return once every thread that is not Python's sleeps, or after two seconds."""
    if not os.path.isdir(_TASKS):
        return
    of_python = {threading.get_native_id(), *(each.native_id for each in threading.enumerate())}
    native = [task for task in os.listdir(_TASKS) if int(task) not in of_python]

    def are_asleep() -> bool:
        time.sleep(0.001)
        return not any(task_state(f"self/task/{task}") in ("R", "D") for task in native)

    if native:
        # Twice in a row, since one that waits for the GIL also sleeps.
        poll(lambda: are_asleep() and are_asleep(), _LONGEST_WAIT)

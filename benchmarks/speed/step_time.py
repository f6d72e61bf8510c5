"""Milliseconds for a step of DDP in a script that knows nothing of mlenv, watched and not.

A machine's speed drifts by far more than the watch costs, so two jobs take short turns. The one
that is not at work is suspended, or its watch would slow the other.
"""

import json
import os
import signal
import statistics
import subprocess
import sys
from pathlib import Path

from mlenv.core.process import task_state
from mlenv.core.waiting import poll

COMMAND = (sys.executable, "-m", "mlenv", "run", "-n2", Path(__file__).with_name("turns.py"))
PAIRS_OF_JOBS = 6  # since one process may stay a little faster than the next
TURNS = 8


class Job:
    def __init__(self, watch: str) -> None:
        variables = os.environ | {"MLENV_WATCH": watch, "TORCH_FR_BUFFER_SIZE": "20000"}
        self._launcher = subprocess.Popen(
            [*COMMAND, str(TURNS)], env=variables, stdout=subprocess.PIPE
        )
        self._await_end_of_turn()  # the first is for warming up

    def _await_end_of_turn(self) -> float:
        seconds, self._pids = json.loads(self._launcher.stdout.readline())
        assert poll(lambda: all(task_state(pid) == "T" for pid in self._pids), 60)
        return seconds

    def _resume(self) -> None:
        for pid in self._pids:
            os.kill(pid, signal.SIGCONT)

    def take_turn(self) -> float:
        self._resume()
        return 1000 * self._await_end_of_turn()

    def finish(self) -> None:
        self._resume()
        assert self._launcher.wait(60) == 0


times: dict[str, list[float]] = {"1": [], "0": []}
for pair in range(PAIRS_OF_JOBS):
    jobs = {watch: Job(watch) for watch in ("10" if pair % 2 else "01")}
    for _ in range(TURNS):
        for watch, job in jobs.items():
            times[watch].append(job.take_turn())
    for job in jobs.values():
        job.finish()
unwatched = statistics.median(times["0"])
ratio = statistics.median(ours / peer for ours, peer in zip(times["1"], times["0"], strict=True))
print(json.dumps([ratio * unwatched, unwatched]))

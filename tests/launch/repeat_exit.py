"""Counts clean ends of a DDP script under `mlenv run`. A hang at exit shows in few runs.

Usage: repeat_exit.py [RUNS] [RANKS] [flags of `mlenv run`]
"""

import os
import subprocess
import sys
from pathlib import Path

SCRIPT = Path(__file__).resolve().with_name("programs") / "local_model.py"
DEADLINE = 120


def problem_of_one_run(ranks, flags):
    command = (sys.executable, "-m", "mlenv", "run", "-n", str(ranks), *flags, SCRIPT)
    # Torch looks up the name of every store connection. This keeps glibc from asking a name server.
    environ = os.environ | {"RES_OPTIONS": "attempts:0", "CUDA_VISIBLE_DEVICES": ""}
    try:
        done = subprocess.run(command, env=environ, capture_output=True, timeout=DEADLINE)
    except subprocess.TimeoutExpired:
        return f"still running after {DEADLINE} s"
    if done.returncode:
        return f"status {done.returncode}: {done.stderr.decode()}"
    return ""


def main(runs=200, ranks=8, *flags):
    clean = 0
    for run in range(1, runs + 1):
        problem = problem_of_one_run(ranks, flags)
        if not problem:
            clean += 1
        if problem or run % 20 == 0 or run == runs:
            print(f"{clean} of {run} runs on {ranks} ranks ended cleanly", problem, flush=True)
    return clean != runs


if __name__ == "__main__":
    sys.exit(main(*map(int, sys.argv[1:3]), *sys.argv[3:]))

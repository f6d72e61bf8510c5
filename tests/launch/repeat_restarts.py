"""Restarts a DDP job many times, and checks that the launcher's memory and open files stay flat.

Usage: repeat_restarts.py [RESTARTS] [NODES]
"""

import os
import re
import subprocess
import sys
from pathlib import Path

from mlenv import env

PROGRAM = Path(__file__).parent / "programs" / "measures_launcher.py"
SECONDS_AN_ATTEMPT = 20
WARM_UP = 5  # attempts
MOST_GROWTH = 2048  # KiB


def main(restarts=100, nodes=1):
    command = [sys.executable, "-m", "mlenv", "run", "-n2", f"--max-restarts={restarts}"]
    if nodes > 1:
        command += [f"--nnodes={nodes}", f"--rdzv-endpoint=127.0.0.1:{env.get_random_port()}"]
    # Torch looks up the name of every store connection. This keeps glibc from asking a name server.
    environ = os.environ | {"RES_OPTIONS": "attempts:0", "CUDA_VISIBLE_DEVICES": ""}
    streams = {"stdout": subprocess.PIPE, "stderr": subprocess.DEVNULL, "text": True}
    jobs = [
        subprocess.Popen([*command, f"--node-rank={node}", PROGRAM], env=environ, **streams)
        for node in range(nodes)
    ]
    try:
        outputs = [job.communicate(timeout=SECONDS_AN_ATTEMPT * (restarts + 1))[0] for job in jobs]
    finally:
        for job in jobs:
            job.kill()
    is_good = not any(job.returncode for job in jobs)
    print(f"statuses after {restarts} restarts: {[job.returncode for job in jobs]}")
    for name in ("launcher", "zygote"):
        attempts = [tuple(map(int, row)) for row in re.findall(rf"{name} (\d+) (\d+)", outputs[0])]
        memory, files = attempts[min(WARM_UP, restarts)]
        last_memory, last_files = attempts[-1]
        print(f"{name}: {memory} -> {last_memory} KiB, {files} -> {last_files} open files")
        is_good &= len(attempts) == restarts + 1
        is_good &= last_memory - memory <= MOST_GROWTH and last_files <= files
    return not is_good


if __name__ == "__main__":
    sys.exit(main(*map(int, sys.argv[1:])))

"""soak.py [RUNS] [FIRST SEED]: seeded healthy jobs under a short limit. None may say a word."""

import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

PROGRAM = Path(__file__).with_name("programs") / "healthy.py"
VARIABLES = {"MLENV_STALL_WARNING": "3", "MLENV_STALL_LIMIT": "3", "CUDA_VISIBLE_DEVICES": ""}
PRELOADED = ("fsdp", "tensor.parallel", "pipelining", "checkpoint")
SEEDS_A_JOB = 10  # each has an init() of its own; they share the import of torch


def run(seeds):
    preloads = [f"--preload=torch.distributed.{name}" for name in PRELOADED]
    command = [sys.executable, "-m", "mlenv", "run", "-n2", *preloads, PROGRAM, "--seeds", *seeds]
    variables = os.environ | VARIABLES | {"RES_OPTIONS": "attempts:0"}
    job = subprocess.run(command, env=variables, capture_output=True, text=True, timeout=900)
    if job.returncode or "mlenv:" in job.stderr:
        print(f"seeds {seeds[0]} to {seeds[-1]}: status {job.returncode}\n{job.stderr}")
        return 0
    return job.stdout.count("passed")


runs, first = [*map(int, sys.argv[1:]), *(100, 0)[len(sys.argv) - 1 :]]
seeds = list(map(str, range(first, first + runs)))
with ThreadPoolExecutor(2) as pool:
    silent = sum(pool.map(run, (seeds[n : n + SEEDS_A_JOB] for n in range(0, runs, SEEDS_A_JOB))))
print(f"{silent} of {runs} runs ended well and in silence")
sys.exit(silent != runs)

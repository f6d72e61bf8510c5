"""soak.py [RUNS] [FIRST SEED]: seeded healthy jobs under short limits. None may say a word.

Each seed runs twice: a script that calls `init()`, and a plain one with a progress limit too.
"""

import os
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

PROGRAMS = Path(__file__).resolve().with_name("programs")
VARIABLES = {
    "MLENV_STALL_WARNING": "3",
    "MLENV_STALL_LIMIT": "3",
    "CUDA_VISIBLE_DEVICES": "",
    "RES_OPTIONS": "attempts:0",
}
PRELOADED = ("fsdp", "tensor.parallel", "pipelining", "checkpoint")
SEEDS_A_JOB = 10  # each has an init() of its own; they share the import of torch


def count_passes(size, program, *arguments, **variables):
    preloads = [f"--preload=torch.distributed.{name}" for name in PRELOADED]
    launcher = [sys.executable, "-m", "mlenv", "run", f"-n{size}", *preloads]
    with tempfile.TemporaryDirectory() as empty:
        job = subprocess.run(
            [*launcher, PROGRAMS / program, *arguments],
            env=os.environ | VARIABLES | variables,
            cwd=empty,
            capture_output=True,
            text=True,
            timeout=900,
        )
    if job.returncode or "mlenv:" in job.stderr or "mlenv run:" in job.stderr:
        what = " ".join((program, *arguments))
        print(f"{what} on {size} ranks: status {job.returncode}\n{job.stderr}", flush=True)
        return 0
    return job.stdout.count("passed")


def run_with_init(seeds):
    return count_passes(2, "healthy.py", "--seeds", *seeds)


def run_plain(seed):
    size = 2 + int(seed) % 2  # the third is no coordinator
    return count_passes(size, "healthy_plain.py", "--seed", seed, MLENV_PROGRESS_LIMIT="3")


runs, first = [*map(int, sys.argv[1:]), *(100, 0)[len(sys.argv) - 1 :]]
seeds = list(map(str, range(first, first + runs)))
batches = [seeds[start : start + SEEDS_A_JOB] for start in range(0, runs, SEEDS_A_JOB)]
with ThreadPoolExecutor(2) as pool:
    with_init = pool.map(run_with_init, batches)
    plain = pool.map(run_plain, seeds)
    silent = {"with init()": sum(with_init), "of a plain script": sum(plain)}
for kind, count in silent.items():
    print(f"{count} of {runs} runs {kind} ended well and in silence")
sys.exit(any(count != runs for count in silent.values()))

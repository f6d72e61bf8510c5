"""repeat_signals.py [SEEDS] [FIRST SEED]: stops the compiled examples at random moments.

Each seed starts an example where its last run has stopped, and signals every process of the job,
as Slurm does. The moment is any after `stop_on()`: in the imports, in the compiler, while the
workers start, or in a step. Every run must save and exit with 0, and the last one must end with the
weights of a run that nothing has disturbed.

All runs share torch's compile cache, TORCHINDUCTOR_CACHE_DIR, which outlasts this program. So only
the first one builds kernels, and a seed costs little more than its imports and the tracing.
"""

import contextlib
import os
import random
import re
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import psutil
import torch
from torch.distributed.checkpoint.format_utils import dcp_to_torch_save

HERE = Path(__file__).resolve().parent
EXAMPLES = HERE.parents[1] / "examples"
STEPS = 600
DEADLINE = 600
VARIABLES = {
    "COMPILE": "1",
    "STEPS": str(STEPS),
    "SAVE_EVERY": str(STEPS),
    "CUDA_VISIBLE_DEVICES": "",
    "RES_OPTIONS": "attempts:0",
    "TORCHINDUCTOR_VEC_ISA_OK": "1",  # or each run would import torch once more for each ISA
}


def start(example, directory, *, is_slow):
    command = [sys.executable, "-m", "mlenv", "run", "-n2", HERE / "programs/paced_example.py"]
    variables = os.environ | VARIABLES
    variables |= {"EXAMPLE": str(EXAMPLES / f"{example}.py"), "PAUSE": "0.2" if is_slow else "0"}
    variables.pop("PYTHONDONTWRITEBYTECODE", None)  # or each run may compile torch's source again
    for mark in directory.glob("mark-*"):
        mark.unlink()
    with open(directory / "output", "w") as output:
        return subprocess.Popen(command, cwd=directory, env=variables, stdout=output, stderr=output)


def finish(job, directory):
    """Return the output of a job that has ended well."""
    status = job.wait(DEADLINE)
    output = (directory / "output").read_text()
    if status or re.search("mlenv:|Traceback", output):
        raise AssertionError(f"status {status}:\n{output}")
    return output


def wait_for_marks(job, directory, name):
    """Return the time at which both ranks had come that far."""
    end = time.monotonic() + DEADLINE
    while len(list(directory.glob(f"mark-{name}-*"))) < 2:
        assert job.poll() is None and time.monotonic() < end, (directory / "output").read_text()
        time.sleep(0.01)
    return time.monotonic()


def signal_every_process(job, number):
    """psutil checks a process's start time, so a stranger that gets a freed id is never hit."""
    leader = psutil.Process(job.pid)
    for process in (leader, *leader.children(recursive=True)):
        with contextlib.suppress(psutil.NoSuchProcess):
            process.send_signal(number)


def weights(example, directory):
    if example == "preemptible":
        return torch.load(directory / "checkpoint.pt", weights_only=True)["network"]
    dcp_to_torch_save(directory / f"checkpoints/step-{STEPS}", directory / "whole.pt")
    return torch.load(directory / "whole.pt", weights_only=False)["model"]


def seconds_to_first_step(example, directory):
    """Run the example undisturbed. The first run also fills the compiler's cache."""
    job = start(example, directory, is_slow=False)
    listening = wait_for_marks(job, directory, "listening")
    stepping = wait_for_marks(job, directory, "stepping")
    finish(job, directory)
    return stepping - listening


def stop_once(example, directory, seed, start_up):
    rng = random.Random(seed)
    number = rng.choice([signal.SIGUSR1, signal.SIGTERM])
    job = start(example, directory, is_slow=True)
    began = wait_for_marks(job, directory, "listening")
    moment = began + rng.uniform(0, 1.3 * start_up)
    while time.monotonic() < moment and len(list(directory.glob("mark-far-*"))) < 2:
        time.sleep(0.01)
    waited = time.monotonic() - began
    signal_every_process(job, number)
    step = re.search(rf"stopped at step (\d+): {number.name}", finish(job, directory))[1]
    print(f"seed {seed}: {example}, {number.name} after {waited:.1f} s, step {step}", flush=True)


def try_example(example, seeds):
    if not seeds:
        return
    with tempfile.TemporaryDirectory() as directory:
        calm = Path(directory, "calm")
        stopped = Path(directory, "stopped")
        calm.mkdir()
        stopped.mkdir()
        start_up = min(seconds_to_first_step(example, calm), 10)
        for seed in seeds:
            stop_once(example, stopped, seed, start_up)
        finish(start(example, stopped, is_slow=False), stopped)
        resumed = weights(example, stopped)
        undisturbed = weights(example, calm)
        assert all(torch.equal(resumed[name], undisturbed[name]) for name in undisturbed)


count = int(sys.argv[1]) if sys.argv[1:] else 50
first = int(sys.argv[2]) if sys.argv[2:] else 0
seeds = range(first, first + count)
try_example("preemptible", seeds[::2])
try_example("fsdp", seeds[1::2])
print(f"{count} of {count} seeds saved, and resumed to the weights of an undisturbed run")

"""The examples, under Slurm's real signals, requeues and cancellations."""

import json
import os
import re
import shutil
import signal
import time
from pathlib import Path

import pytest
import torch
from support import ROOT, TESTS, WARM_PYTHON, eventually, restart_requeued

EXAMPLES = ROOT / "examples"
PACED = TESTS / "job" / "programs" / "paced_example.py"
needs_fsdp = pytest.mark.skipif(torch.__version__ < "2.6", reason="this torch has no FSDP2")


class Batch:
    """An example's batch script, submitted with its program paced."""

    def __init__(self, cluster, name, events, *options, command=None):
        self.slurm = lambda *words: cluster("login", *words).succeeds().strip()
        self._cluster = cluster
        shutil.copy(PACED, f"{name}.py")
        text = (EXAMPLES / f"{name}.sbatch").read_text()
        Path("job").write_text(
            re.sub(r"(?m)^srun .*", f"{command} {name}.py", text) if command else text
        )
        os.environ.update(EXAMPLE=str(EXAMPLES / f"{name}.py"), AT=json.dumps(events))
        self.id = self.slurm("sbatch", "--parsable", "-o", "out", *options, "job")

    @property
    def output(self):
        return Path("out").read_text() if Path("out").exists() else ""

    def wait_for(self, words):
        try:
            eventually(lambda: words in self.output, 150)
        except AssertionError:
            raise AssertionError(f"{words!r} never came:\n{self.output}") from None

    def restart(self, count=1):
        restart_requeued(self._cluster, self.id, count)

    def last_state(self):
        eventually(lambda: time.sleep(0.2) or not self.slurm("squeue", "-h", "-t", "R,CG"))
        return self.slurm("squeue", "-h", "-t", "all", "-j", self.id, "-o", "%T")


WARM = f"srun --kill-on-bad-exit {WARM_PYTHON}"


def weights(path):
    import torch.distributed.checkpoint.format_utils as formats

    formats.dcp_to_torch_save(path, "whole.pt")
    return torch.load("whole.pt", weights_only=False)["model"]


def assert_as_if_undisturbed(processes, steps):
    for process in processes.ranks(EXAMPLES / "fsdp.py", 2, CHECKPOINTS="calm", SAVE_EVERY=999):
        process.succeeds()
    resumed, calm = (weights(f"{name}/step-{steps}") for name in ("checkpoints", "calm"))
    assert len(calm) == 4 and all(torch.equal(resumed[name], calm[name]) for name in calm)


@pytest.mark.life
def test_the_preemptible_example_stops_and_resumes_under_mlenv_run(processes):
    variables = {"EXAMPLE": EXAMPLES / "preemptible.py", "STEPS": 40}
    job = processes.start(
        "mlenv", "run", "-n2", PACED, variables=variables | {"AT": '{"0 3": "hold"}'}
    )
    eventually(lambda: "holding" in job.output, 150)
    job.popen.send_signal(signal.SIGUSR1)
    first, second = re.findall(r"stopped at step (\d+): SIGUSR1 on rank", job.succeeds())
    assert first == second and not re.search("mlenv|Traceback", job.output)
    for process in (ranks := processes.ranks(PACED, 2, **variables)):
        process.succeeds()
    assert ranks[0].output == f"resumed at step {first}\nfinished 40 steps\n"


@pytest.mark.cluster
@needs_fsdp
def test_fsdp_survives_a_warning_and_a_requeue(cluster, processes):
    os.environ["STEPS"] = "200"
    job = Batch(cluster, "fsdp", {"0 3": "hold", "1 120": "hold"}, command=WARM)
    job.wait_for("holding in run 0")
    job.slurm("scancel", "--signal=USR1", job.id)
    job.restart()
    job.wait_for("holding in run 1")
    job.slurm("scontrol", "requeue", job.id)
    job.restart(2)
    job.wait_for("finished 200 steps")
    stops = re.findall(r"stopped at step (\d+): (\w+)", job.output)
    assert [reason for _, reason in stops] == ["SIGUSR1", "SIGTERM"]
    assert re.findall(r"resumed at step (\d+)", job.output) == [step for step, _ in stops]
    assert not re.search("mlenv:|Traceback", job.output)
    assert_as_if_undisturbed(processes, 200)


@pytest.mark.cluster
@pytest.mark.parametrize("name", ["preemptible", pytest.param("fsdp", marks=needs_fsdp)])
def test_a_cancelled_job_saves_and_stays_cancelled(cluster, name):
    job = Batch(cluster, name, {"0 3": "hold"}, command=WARM if name == "preemptible" else None)
    job.wait_for("holding")
    job.slurm("scancel", job.id)
    assert job.last_state() == "CANCELLED"
    assert job.output.count("was cancelled, so it is not requeued") == 1, job.output
    assert any(Path().glob("checkpoint.pt")) or any(Path().glob("checkpoints/step-*"))


@pytest.mark.cluster
@pytest.mark.parametrize(("warning", "reason"), [("USR1@600", "SIGUSR1"), ("", "SIGTERM")])
def test_a_job_that_runs_out_of_time_is_requeued(cluster, warning, reason):
    """Slurm looks at the limits twice a minute, and then sends the signal by itself."""
    signal_option = f"--signal={warning or 'CONT@1'}"
    job = Batch(cluster, "preemptible", {"0 3": "hold"}, signal_option, command=WARM)
    job.wait_for("holding")
    end = "TimeLimit=5" if warning else "EndTime=now+1"
    job.slurm("scontrol", "update", f"job={job.id}", end)
    job.wait_for(f": {reason} on rank")
    assert job.last_state() == "PENDING" and not re.search("mlenv:|Traceback", job.output)


@pytest.mark.cluster
@needs_fsdp
def test_fsdp_heals_after_a_crash_and_a_stall(cluster, processes):
    os.environ.update(STEPS="40", SAVE_EVERY="10", MLENV_STALL_LIMIT="8")
    job = Batch(cluster, "fsdp", {"0 15": "crash 1", "1 25": "stall 0"})
    job.wait_for("finished 40 steps")
    assert re.findall(r"resumed at step (\d+)", job.output) == ["10", "20"]
    assert re.search(r"mlenv run: .*rank 1 .*MemoryError: planted", job.output)
    assert re.search(r"mlenv run: .*rank 0 on node01 .* holds up the job", job.output)
    assert job.last_state() == "COMPLETED"
    assert_as_if_undisturbed(processes, 40)

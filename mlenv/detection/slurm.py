"""Slurm: a task of an srun step, or a lone process in an allocation."""

from __future__ import annotations

import re
from collections.abc import Callable
from typing import Literal

from mlenv.core import fields
from mlenv.core.fields import Field, is_digits
from mlenv.core.values import Environment, Value, Values
from mlenv.detection.base import Launcher, Source, derive_port
from mlenv.detection.hostlist import first_host, hosts, position_of, task_counts, tasks_on_node

# From here up, ids mark the batch script, salloc's shell and other steps that srun did not start.
_FIRST_RESERVED_STEP = 0xFFFFFFF0


def _parse_step(text: str) -> int:
    if not is_digits(text):
        raise ValueError("is not a step id. Leave it as Slurm set it, or set MASTER_PORT")
    return int(text)


_STEP = Field("step", "SLURM_STEP_ID", _parse_step)


class Slurm(Launcher):
    """Only srun starts ranks. A batch script has SLURM_PROCID too, but is one process."""

    name = "slurm"
    markers = ("SLURM_PROCID", "SLURM_JOB_ID", "SLURM_JOBID")
    table = {
        fields.RANK: "SLURM_PROCID",
        fields.LOCAL_RANK: "SLURM_LOCALID",
        fields.WORLD_SIZE: "SLURM_STEP_NUM_TASKS",
        fields.NODE_RANK: "SLURM_NODEID",
        fields.NUM_NODES: "SLURM_STEP_NUM_NODES",
        fields.JOB_ID: "SLURM_JOB_ID",
        fields.RESTART_COUNT: "SLURM_RESTART_COUNT",
    }
    also_reads = (
        "SLURM_STEP_ID",
        "SLURM_STEP_NODELIST",
        "SLURM_STEP_TASKS_PER_NODE",
        "SLURM_GTIDS",
        "SLURM_JOB_NODELIST",
        "SLURM_JOB_NUM_NODES",
        "SLURM_NTASKS",
        "SLURMD_NODENAME",
        "SLURM_HET_SIZE",
        "SLURM_PACK_SIZE",
        "SLURM_STEPID",
        "SLURM_PTY_PORT",
        "SLURM_GPUS_ON_NODE",
        "SLURM_GPUS_PER_TASK",
        "SLURM_TRES_PER_TASK",
        "SLURMD_TRES_BIND",
        "SLURM_TRES_BIND",
        "SLURM_GPU_BIND",
        "SLURM_JOB_START_TIME",
        "SLURM_JOB_END_TIME",
        "SLURM_ARRAY_JOB_ID",
        "SLURM_ARRAY_TASK_ID",
    )
    prefixes = ("SLURM_", "SLURMD_")

    def detect(self, environ: Environment) -> Source:
        values = Values(environ.read(fields.JOB_ID, "SLURM_JOBID"), *environ.read_table(self.table))
        step = environ.read(_STEP) or environ.read(_STEP, "SLURM_STEPID")
        if _in_step(environ, step):
            return self._task(environ, values, step)
        allocation = self._allocation(environ, values)
        rank = values.get(fields.RANK)
        if step or not rank or rank.text == "0":
            return allocation
        # Only srun gives a number above 0, so something has dropped the step's variables.
        problem = (
            f"{rank} shows that srun started this process as one of several, but the step's "
            "variables are missing, as in a container that drops them. Pass in every SLURM_* "
            "variable, or at least SLURM_STEP_ID, SLURM_STEP_NUM_TASKS and SLURM_STEP_NODELIST. "
            "For independent tasks, set MLENV_LAUNCHER=none."
        )
        return allocation._replace(values=Values(rank, *allocation.values), problem=problem)

    def _task(self, environ: Environment, values: Values, step: Value[int] | None) -> Source:
        """Describe a process that srun has started."""
        job = values.get(fields.JOB_ID)
        job_id = job.text if job else "?"
        step_id = step.text if step else "?"
        launch_id = f"Slurm step {job_id}.{step_id}"
        master = environ.derive(fields.MASTER_ADDR, "SLURM_STEP_NODELIST", first_host)
        return Source(
            Values(environ.read(fields.WORLD_SIZE, "SLURM_NTASKS"), _local_size(environ), *values),
            self,
            why=f"SLURM_PROCID is set, inside {launch_id}",
            defines_world=True,
            derived=Values(master, _port(job, step)),
            launch_id=launch_id,
            process_id=f"{launch_id} {values[fields.RANK].text}",
        )

    def _allocation(self, environ: Environment, values: Values) -> Source:
        """Describe a process in a job but in no step, such as the batch script."""
        advice = ""
        for variable, unit in (("SLURM_JOB_NUM_NODES", "nodes"), ("SLURM_NTASKS", "tasks")):
            count = environ.text(variable) or ""
            if is_digits(count) and int(count) > 1:
                advice = (
                    f"this Slurm job has {count} {unit} ({variable}), but srun did not start this "
                    "process, so it runs alone. Put `srun` in front of the command, or set "
                    "MLENV_LAUNCHER=none if one process is what you want."
                )
        job = values.get(fields.JOB_ID)
        master = environ.derive(fields.MASTER_ADDR, "SLURM_JOB_NODELIST", first_host)
        return Source(
            values.only(fields.JOB),
            self,
            why="this is a Slurm allocation, but no srun step",
            derived=Values(master, _port(job, None)),
            process_id=f"job {job.text}" if job else "",
            advice=advice,
            has_idle_nodes=environ.text("SLURM_JOB_NUM_NODES") not in (None, "1"),
        )

    def gives_own_gpu(self, environ: Environment, local_size: Value[int] | None) -> bool:
        is_only_one = environ.text("SLURM_GPUS_ON_NODE") == "1" and local_size is not None
        return not is_only_one or _has_gpus_per_task(environ)

    def gpu_binding(self, environ: Environment, visible: int) -> Literal["own", "some", None]:
        if _has_gpus_per_task(environ):
            return "own"
        on_node = environ.text("SLURM_GPUS_ON_NODE") or ""
        sees_fewer = is_digits(on_node) and int(on_node) > visible
        is_bound = _binding_rule(environ) not in (None, "none")
        return "some" if sees_fewer or is_bound else None

    def serves_store(self, environ: Environment, host: str) -> bool | None:
        # The node list is sorted, so its first host need not hold rank 0.
        first = environ.derive(fields.MASTER_ADDR, "SLURM_STEP_NODELIST", first_host)
        local_rank = environ.text("SLURM_LOCALID")
        position = _own_position(environ)
        if first is None or local_rank is None or position is None or host != first.get():
            return None
        return position == 0 and local_rank == "0"

    def tasks_by_host(self, environ: Environment) -> dict[str, int]:
        counts = environ.text("SLURM_STEP_TASKS_PER_NODE")
        nodelist = environ.text("SLURM_STEP_NODELIST")
        if not (counts and nodelist):
            return {}
        try:
            return dict(zip(hosts(nodelist), task_counts(counts), strict=True))
        except ValueError:
            return {}

    def waiting_hint(self, environ: Environment) -> str:
        if not environ.text("SLURM_PTY_PORT"):
            return ""
        return " In the shell of `srun --pty` no other rank runs: set MLENV_LAUNCHER=none."


def job_reference(environ: Environment) -> str | None:
    """Return the name under which Slurm's commands know this job, or this task of an array."""
    job = environ.text("SLURM_JOB_ID") or environ.text("SLURM_JOBID") or ""
    task = environ.text("SLURM_ARRAY_TASK_ID") or ""
    if not is_digits(job):
        return None
    # One task has the array's own id, which to Slurm means all of them.
    if job == environ.text("SLURM_ARRAY_JOB_ID") and is_digits(task):
        return f"{job}_{task}"
    return job


def _in_step(environ: Environment, step: Value[int] | None) -> bool:
    """Tell whether srun has started this process."""
    if not environ.text("SLURM_PROCID"):
        return False
    if step is None:
        return environ.text("SLURM_STEP_NUM_TASKS") is not None
    if step.text.startswith("-") or (is_digits(step.text) and step.get() >= _FIRST_RESERVED_STEP):
        return False
    return not _step_is_the_submitters(environ)


def _step_is_the_submitters(environ: Environment) -> bool:
    """Tell whether this is a batch script that has inherited the step that it was submitted from.

    A batch script is the only task on its node, which those variables then contradict.
    """
    if environ.text("SLURM_GTIDS") != "0" or environ.text("ENVIRONMENT") != "BATCH":
        return False
    node = environ.text("SLURMD_NODENAME")
    nodelist = environ.text("SLURM_STEP_NODELIST")
    counts = environ.text("SLURM_STEP_TASKS_PER_NODE")
    if not (node and nodelist and counts) or environ.text("SLURM_PROCID") != "0":
        return False
    try:
        position = position_of(node, nodelist)
        return position is None or tasks_on_node(counts, position) != 1
    except ValueError:
        return False  # the getter that needs the bad value reports it


def _binding_rule(environ: Environment) -> str | None:
    """Return the word of `--gpu-bind`, such as `closest`, or `per_task` for `--gpus-per-task`."""
    text = environ.text("SLURMD_TRES_BIND") or environ.text("SLURM_TRES_BIND")
    if text is None:  # an older Slurm
        text = "gpu:" + (environ.text("SLURM_GPU_BIND") or "")
    rule = re.search(r"gpu:(?:verbose,)?(\w+)", text)
    return rule[1] if rule else None


def _has_gpus_per_task(environ: Environment) -> bool:
    if rule := _binding_rule(environ):
        return rule == "per_task"
    tres = environ.text("SLURM_TRES_PER_TASK") or ""  # which may be only `cpu=2`
    return bool(environ.text("SLURM_GPUS_PER_TASK")) or "gpu" in tres


def _port(job: Value[str] | None, step: Value[int] | None) -> Value[int] | None:
    """Derive a port that differs between the steps of a job, which may run side by side."""
    if job is None:
        return None

    def port(job_id: str) -> int:
        return derive_port(job_id, step.get() if step else -1)

    variables = f"{job.variable} and {step.variable}" if step else job.variable
    return Value(fields.MASTER_PORT, job.variable, job.text, None, port, derived_from=variables)


def _local_size(environ: Environment) -> Value[int] | None:
    """Return the number of the step's tasks on this node."""
    # A heterogeneous job numbers nodes by component but lists task counts by host name.
    is_heterogeneous = environ.text("SLURM_HET_SIZE") or environ.text("SLURM_PACK_SIZE")
    if is_heterogeneous and environ.text("SLURM_GTIDS"):
        return environ.read(fields.LOCAL_WORLD_SIZE, "SLURM_GTIDS", _count_listed)

    def tasks_at(position: Callable[[], int]) -> Value[int] | None:
        return environ.read(
            fields.LOCAL_WORLD_SIZE,
            "SLURM_STEP_TASKS_PER_NODE",
            lambda counts: tasks_on_node(counts, position()),
        )

    node = environ.read(fields.NODE_RANK, "SLURM_NODEID")
    if node is None or is_heterogeneous:
        by_name = _own_position(environ)
        if by_name is not None:
            return tasks_at(lambda: by_name)
    return None if node is None else tasks_at(node.get)


def _count_listed(text: str) -> int:
    return len(text.split(","))


def _own_position(environ: Environment) -> int | None:
    """Return this node's place in the step's node list."""
    name = environ.text("SLURMD_NODENAME") or environ.hostname
    nodelist = environ.text("SLURM_STEP_NODELIST")
    if not (name and nodelist):
        return None
    try:
        position = position_of(name, nodelist)
        if position is None:
            position = position_of(name.partition(".")[0], nodelist)
    except ValueError:
        return None
    return position

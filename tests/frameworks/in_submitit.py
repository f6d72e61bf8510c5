"""in_submitit.py local|slurm"""

import sys

import submitit


def work():
    from checker import check, env, numbers

    job = submitit.JobEnvironment()
    assert numbers() == (job.global_rank, job.num_tasks, job.local_rank)
    assert env.get_job_id() == job.job_id
    with env.init():
        return check(job.global_rank, job.num_tasks, job.local_rank)


executor = submitit.AutoExecutor("logs", cluster=sys.argv[1])
nodes = 2 if sys.argv[1] == "slurm" else 1
executor.update_parameters(nodes=nodes, tasks_per_node=2 // nodes, timeout_min=5)
print(*executor.submit(work).results())

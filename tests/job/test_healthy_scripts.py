"""What the watch must leave alone in a script that never imports mlenv. `./dev soak` has more."""

import re
import shlex
from pathlib import Path

import pytest
import torch
from support import WARM_RUN, script

HEALTHY = Path(__file__).with_name("programs") / "healthy_plain.py"
LIMITS = {"MLENV_STALL_WARNING": 4, "MLENV_STALL_LIMIT": 4, "MLENV_PROGRESS_LIMIT": 4}

records_unlisted_groups = pytest.mark.skipif(
    torch.__version__ < "2.8" or torch.__version__ >= "2.16.dev0",
    reason="its recorder knows no gloo group that is made directly",
)


@pytest.mark.parametrize(
    "phases",
    [
        "forked_workers suspension leaves_one_by_one",
        "spawned_workers subprocesses saves_afterwards",
        "ring second_group first_leaves_early",
        pytest.param("unlisted_group keeps_its_group", marks=records_unlisted_groups),
    ],
)
def test_it_ends_well_and_in_silence(processes, phases):
    command = (*shlex.split(WARM_RUN), "-n3", HEALTHY, *phases.split())
    assert processes.start(*command, variables=LIMITS).succeeds() == "passed\n"


REPLICA = """
    import sys, time
    from datetime import timedelta
    import torch, torch.distributed as dist

    replica = int(sys.argv[1])
    dist.init_process_group("gloo")
    store = dist.FileStore(f"store-{dist.get_rank()}", 2)
    between_replicas = dist.ProcessGroupGloo(store, replica, 2, timedelta(seconds=60))
    time.sleep(7 * replica)
    if str(dist.get_rank()) in sys.argv[2]:
        work = between_replicas.allreduce([torch.ones(1)])
        work.wait()
    elif sys.argv[3] == "works":  # as a torchft rank does whose peer has just gone
        time.sleep(7 * (1 - replica))
    dist.barrier()
    dist.destroy_process_group()
"""


@records_unlisted_groups
@pytest.mark.parametrize(
    ("ranks", "other", "named"),
    [("01", "", "ranks 0-1"), ("1", "waits", "rank 1"), ("1", "works", "rank 1")],
)
def test_a_wait_for_another_job_is_reported_and_ends_nothing(processes, ranks, other, named):
    command = (*shlex.split(WARM_RUN), "-n2", script(REPLICA))
    waiting = processes.start(*command, 0, ranks, other, variables={"MLENV_STALL_LIMIT": 2})
    processes.start(*command, 1, ranks, other).succeeds()
    assert re.match(f"mlenv: .* wait of {named} may be for another job", waiting.succeeds())


SENDS_WEIGHTS = """
    import os, sys, time
    import torch, torch.distributed as dist
    from torch.distributed import distributed_c10d as c10d

    def shared_group(rank):
        "As inference servers make theirs: torch lists it, and it numbers its members from 0."
        store = dist.PrefixStore("weights", dist.FileStore("weights", 2))
        group, _ = c10d._new_process_group_helper(2, rank, [], "gloo", store, "weights",
                                                  timeout=c10d.default_pg_timeout)
        c10d._world.pg_group_ranks[group] = {0: 0, 1: 1}
        return group

    is_server = sys.argv[1] == "server"
    dist.init_process_group("gloo")
    if is_server or dist.get_rank() == 0:
        group = shared_group(int(is_server))
        open(f"ready-{is_server}", "w").close()
        time.sleep(6 * is_server)
        dist.all_reduce(torch.ones(1), group=group)
    else:
        while not os.path.exists("ready-False"):
            time.sleep(0.1)
        time.sleep(6 * (sys.argv[1] == "works"))
    dist.barrier()
    dist.destroy_process_group()
"""


@pytest.mark.parametrize("other", ["waits", "works"])
def test_a_slow_process_outside_the_job_is_not_taken_for_a_rank(processes, other):
    program = script(SENDS_WEIGHTS)
    server = processes.start(*shlex.split(WARM_RUN), "-n1", program, "server")
    job = processes.start(*shlex.split(WARM_RUN), "-n2", "--stall-limit=3", program, other)
    assert re.match("mlenv: .* wait of rank 0 may be for another job", job.succeeds())
    assert "holds up" not in job.output
    assert "mlenv" not in server.succeeds()  # torch 2.16 itself warns of the second numbering

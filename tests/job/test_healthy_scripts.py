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
    dist.barrier()
    dist.destroy_process_group()
"""


@records_unlisted_groups
@pytest.mark.parametrize(("ranks", "named"), [("01", "ranks 0-1"), ("1", "rank 1")])
def test_a_wait_for_another_job_is_reported_and_ends_nothing(processes, ranks, named):
    command = (*shlex.split(WARM_RUN), "-n2", script(REPLICA))
    waiting = processes.start(*command, 0, ranks, variables={"MLENV_STALL_LIMIT": 2})
    processes.start(*command, 1, ranks).succeeds()
    assert re.match(f"mlenv: .* wait of {named} may be for another job", waiting.succeeds())

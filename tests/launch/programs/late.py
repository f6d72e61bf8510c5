"""late.py WHERE [FAULT]: the rank on the node named in LATE, or else the last, does FAULT there.

It knows nothing of mlenv, unless WHERE says so. The others wait for it, for TIMEOUT seconds.
"""

import ctypes
import os
import signal
import sys
import threading
import time
from datetime import timedelta

where, fault, *_ = (*sys.argv[1:], "asleep")
RANK = int(os.environ["RANK"])
TIMEOUT = timedelta(seconds=float(os.environ.get("TIMEOUT", 600)))
if "LATE" in os.environ:
    IS_LATE = os.environ["LATE"] in (os.environ.get("NODE"), "all")
else:
    IS_LATE = int(os.environ["WORLD_SIZE"]) - 1 == RANK
    IS_LATE &= os.environ["TORCHELASTIC_RESTART_COUNT"] == "0"


def download(*_):
    time.sleep(float(os.environ.get("SECONDS", 600)))  # asleep


def hold_the_gil():
    threading.Thread(target=download, daemon=True).start()
    time.sleep(1.5)  # in which the watch links the ranks
    ctypes.PyDLL(None).sleep(600)  # with the GIL


def load():
    options = {"collate_fn": download, "multiprocessing_context": "fork"}
    next(iter(torch.utils.data.DataLoader([0], num_workers=1, **options)))


def segfault():
    ctypes.string_at(0)  # the crash


def raises():
    print("  0%|   | 0/9", end="", file=sys.stderr)
    raise KeyError("label")  # the error


def reach(place):
    if IS_LATE and place == where:
        faults = {"asleep": download, "gil": hold_the_gil, "loader": load}
        faults |= {"segfault": segfault, "raises": raises, "leaves": sys.exit}
        faults[fault]()


def end_as_nccl_does():
    if number := os.environ.get("KILLED_BY"):
        arguments = (os.getpid(), getattr(signal, number))
        watchdog = threading.Timer(4, os.kill, arguments)
        watchdog.daemon = True
        watchdog.start()


reach("import")
import torch  # noqa: E402
import torch.distributed as dist  # noqa: E402

reach("group")
if where == "roll call":
    from mlenv import env

    reach("roll call")
    env.init(stall_limit=float(os.environ["OWN_LIMIT"]) if "OWN_LIMIT" in os.environ else None)
else:
    dist.init_process_group("gloo", timeout=TIMEOUT if where == "group" else None)  # the meeting
dist.barrier()  # so that no rank is late for the next
group = dist.new_group(timeout=TIMEOUT) if where == "step" else None
total = torch.ones(1)
dist.all_reduce(total, group=group)
reach("step")
end_as_nccl_does()
dist.all_reduce(total, group=group)  # the step
reach("destroy")
if where == "destroy":
    dist.all_reduce(total, async_op=True)  # so that gloo's destruction waits, as NCCL's does
dist.destroy_process_group()  # the end
reach("exit")
if RANK == 0:
    print("done")

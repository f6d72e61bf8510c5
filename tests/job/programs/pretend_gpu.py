"""pretend_gpu.py CASE: the watch of a GPU job, with stand-ins for the GPU and NCCL's recorder."""

import json
import sys
import threading
import time
import types

import torch

from mlenv import env
from mlenv.job.watched import Watched
from mlenv.runtime import torch_private

case, rank, entries = sys.argv[1], env.get_rank(), []
Watched.device_in_use = lambda _: torch.device("cuda", 0)
loss = types.SimpleNamespace(item=time.sleep, isnan=time.sleep)  # native calls, as GPU waits are
if case == "timeout":
    torch_private.shortest_fatal_timeout = lambda _: 2.0


def dump():
    counts = {
        "last_enqueued_collective": len(entries),
        "last_completed_collective": sum(entry["retired"] for entry in entries),
    }
    return json.dumps({"entries": entries, "pg_status": {"0": counts}})


library = torch._C._distributed_c10d
if torch.__version__ >= "2.15":
    others = library._dump_fr_trace_json
    library._dump_fr_trace_json = lambda *options, backend="gloo": (
        dump() if backend == "nccl2" else others(*options, backend)
    )
else:
    library._dump_nccl_trace_json = lambda *_: dump()


def launch(name, number, *, is_finished=False, is_p2p=False):
    entries.append(
        {
            "process_group": ["0", "default_pg"],
            "collective_seq_id": number,
            "profiling_name": f"nccl:{name}",
            "input_dtypes": ["Float"],
            "input_sizes": [[1]],
            "time_created_ns": time.time_ns(),
            "retired": is_finished,
            "state": "scheduled",
            "is_p2p": is_p2p,
        }
    )


def go_on_without_python():
    """As in a long backward pass: one collective is always pending, but never for long."""
    for number in range(3, 13):
        launch("all_reduce", number)
        time.sleep(0.3)
        entries[-1]["retired"] = True


with env.init():
    for _ in range(8):  # so gloo's half has counted past NCCL's
        env.barrier()
    launch("all_gather", 1)  # a batch's member, which is never marked as finished
    launch("coalesced", 1, is_finished=True)
    launch("send 0->1", 0, is_p2p=True)
    launch("coalesced", 0, is_p2p=True)
    if case == "pipeline":
        loss.isnan(3)
    elif case == "backward":
        threading.Thread(target=go_on_without_python).start()
        loss.isnan(3)
    elif rank == 1:
        time.sleep(3 if case == "graph" else 600)  # the culprit
    elif case == "graph":
        loss.item(3)
    else:
        launch("all_reduce", 3)
        if case == "condition":
            loss.isnan(600)
        loss.item(600)

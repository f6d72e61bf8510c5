"""pretend_gpu.py CASE: the watch of a GPU job, with stand-ins for the GPU and NCCL's recorder."""

import json
import sys
import time
import types

import torch

from mlenv import env
from mlenv.runtime import creation, torch_private

case, rank, entries = sys.argv[1], env.get_rank(), []
seconds = 3 if case == "graph" else 600
real = creation.Watched
creation.Watched = lambda size, local_rank, _, __, job: real(
    size, local_rank, torch.device("cuda", 0), "nccl", job
)
torch._C._distributed_c10d._dump_nccl_trace_json = lambda *_: json.dumps({"entries": entries})
loss = types.SimpleNamespace(item=time.sleep)  # a native call, as a wait for the GPU is
if case == "timeout":
    torch_private.shortest_timeout = lambda _: 2.0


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


with env.init():
    for _ in range(8):  # so gloo's half has counted past NCCL's
        env.barrier()
    launch("coalesced", 0), launch("send 0->1", 0, is_p2p=True)
    launch("all_reduce", 2, is_finished=True)
    if case == "pipeline":
        for _ in range(15):
            loss.item(0.2)
    elif rank == 1:
        time.sleep(seconds)  # the culprit
    else:
        if case != "graph":
            launch("all_reduce", 3)
        loss.item(seconds)  # the wait

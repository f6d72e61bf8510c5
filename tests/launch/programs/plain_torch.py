"""Knows nothing of mlenv, and reports at its exit what it could observe."""

import atexit
import json
import pickle
import sys
import threading

with open("/proc/self/maps") as maps:
    early = "libtorch" in maps.read()

import sibling  # noqa: F401
import torch
import torch.distributed as dist


class Own: ...


dist.init_process_group()
total = torch.ones(1)
dist.all_reduce(total)
facts = [total.item(), torch.get_num_threads(), sys.argv, __name__, __file__, early]
threading.Timer(0.2, facts.append, ["thread"]).start()
atexit.register(lambda: print("FACTS", json.dumps(facts), bool(pickle.dumps(Own()))))
dist.barrier()
dist.destroy_process_group()

"""Uses the launcher's store as torchft does, with no process group. Rank 1 fails while it may."""

import os
from datetime import timedelta

import torch.distributed as dist

rank = os.environ["RANK"]
attempt = int(os.environ["TORCHELASTIC_RESTART_COUNT"])
place = os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"])
store = dist.TCPStore(*place, is_master=False, timeout=timedelta(seconds=60))
visits = store.add(f"visits/{rank}", 1)
print("FACTS", attempt, rank, visits, os.environ["TORCHELASTIC_USE_AGENT_STORE"])
store.set(f"printed/{rank}", "")
store.wait(["printed/0", "printed/1"])
assert rank == "0" or attempt == int(os.environ["TORCHELASTIC_MAX_RESTARTS"])

"""One of two replica groups. torchft's manager joins the launcher's store as a client."""

import sys

import torch
from torchft import Manager, ProcessGroupGloo

from mlenv import env

replica = int(sys.argv[1])
manager = Manager(
    pg=ProcessGroupGloo(),
    load_state_dict=lambda state: None,
    state_dict=dict,
    min_replica_size=2,
    replica_id=f"replica-{replica}",
    hostname="127.0.0.1",
    init_sync=False,
)
manager.start_quorum()
gradient = torch.full((1,), float(replica))
manager.allreduce(gradient).wait()
assert manager.should_commit() and gradient.item() == 0.5
with env.init() as ctx:  # rank 0 runs the manager's server, and must outlast the other's commit
    env.barrier()
    print(f"CHECKED {ctx.rank} of {ctx.world_size} {ctx.launcher}")
manager.shutdown()

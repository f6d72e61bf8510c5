"""One of two replica groups. DDP averages within it, and torchft between them."""

import sys
from datetime import timedelta

import shards
import torch
import torch.distributed as dist
from torchft import Manager, Optimizer, ProcessGroupGloo
from torchft.checkpointing.pg_transport import PGTransport

PATIENCE = timedelta(seconds=150)  # for the other group to start again

replica = int(sys.argv[1])
dist.init_process_group("gloo")
model = torch.nn.parallel.DistributedDataParallel(shards.network().eval())
between_replicas = ProcessGroupGloo(PATIENCE)
manager = Manager(
    pg=between_replicas,
    load_state_dict=model.load_state_dict,
    state_dict=model.state_dict,
    min_replica_size=2,
    replica_id=f"replica-{replica}",
    hostname="127.0.0.1",
    timeout=PATIENCE,
    quorum_timeout=PATIENCE,
    use_async_quorum=False,
    checkpoint_transport=PGTransport(between_replicas, PATIENCE, torch.device("cpu")),
)
optimizer = Optimizer(manager, torch.optim.SGD(model.parameters(), lr=0.01))
data = shards.Shards()
while manager.current_step() < shards.STEPS:
    optimizer.zero_grad()  # which awaits the quorum, and may catch up with the other group
    first = (manager.current_step() * shards.SIZE + shards.RANK) * shards.BATCH
    batch = torch.stack([data[first + offset] for offset in range(shards.BATCH)])
    model(batch + replica).square().mean().backward()
    for parameter in model.parameters():
        manager.allreduce(parameter.grad).wait()
    optimizer.step()
shards.report(model.parameters())
dist.barrier()  # rank 0 runs the manager's server
manager.shutdown()
dist.destroy_process_group()

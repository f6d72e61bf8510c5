import shards
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

mesh = init_device_mesh("cpu", (shards.SIZE,))  # which makes the default group
model = shards.network()
fully_shard(model[0], mesh=mesh)
fully_shard(model, mesh=mesh)
optimizer = torch.optim.AdamW(model.parameters())
for batch in shards.own_batches():
    model(batch).square().mean().backward()
    optimizer.step()
    optimizer.zero_grad()
shards.report(each.full_tensor() for each in model.parameters())
dist.destroy_process_group()

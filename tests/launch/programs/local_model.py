"""A DDP model that outlives `destroy_process_group()`, and goes with its function."""

import torch
import torch.distributed as dist


def main():
    dist.init_process_group("gloo")
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(64, 64))
    optimizer = torch.optim.AdamW(model.parameters())
    model(torch.randn(8, 64)).square().mean().backward()
    optimizer.step()
    dist.all_reduce(torch.ones(1))
    dist.destroy_process_group()


main()

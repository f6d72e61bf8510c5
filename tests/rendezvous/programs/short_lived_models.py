"""Each model goes right after its group."""

import torch

from mlenv import env


def train():
    with env.init(rendezvous_timeout=60):
        model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(2, 2))
        model(torch.ones(2)).sum().backward()
        torch.distributed.all_gather([torch.ones(1) for _ in range(3)], torch.ones(1))


for _ in range(8):
    train()

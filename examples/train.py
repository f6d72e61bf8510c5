"""A small DDP training run. It is the same script under every launcher."""

import logging

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

from mlenv import env

log = logging.getLogger("train")
LR = env.declare("LR", float, default=0.05, doc="learning rate", same_on_all_ranks=True)


def make_dataset() -> TensorDataset:
    inputs = torch.randn(840, 8, generator=torch.Generator().manual_seed(0))
    return TensorDataset(inputs, inputs[:, :1].sin() + inputs[:, 1:2] * 0.5)


def main() -> None:
    env.configure_logging()
    with env.init() as ctx:
        dataset = make_dataset()
        sampler: DistributedSampler = DistributedSampler(dataset)
        loader = DataLoader(dataset, batch_size=20, sampler=sampler)
        network = nn.Sequential(nn.Linear(8, 32), nn.Tanh(), nn.Linear(32, 1)).to(ctx.device)
        model = DistributedDataParallel(network)
        optimizer = torch.optim.SGD(model.parameters(), lr=LR.get())

        losses = []
        for epoch in range(4):
            sampler.set_epoch(epoch)
            total = torch.zeros((), device=ctx.device)
            for inputs, targets in loader:
                loss = nn.functional.mse_loss(model(inputs.to(ctx.device)), targets.to(ctx.device))
                optimizer.zero_grad()
                loss.backward()
                optimizer.step()
                total += loss.detach()
            dist.all_reduce(total)
            losses.append(total.item() / len(loader) / ctx.world_size)
            log.info("epoch %d: loss %.4f", epoch, losses[-1])

        weights = nn.utils.parameters_to_vector(model.parameters()).detach()
        everyones = [torch.empty_like(weights) for _ in range(ctx.world_size)]
        dist.all_gather(everyones, weights)
        if not all(torch.equal(weights, other) for other in everyones):
            raise SystemExit("the ranks ended with different weights")
        if ctx.is_master:
            print(
                f"loss {losses[0]:.4f} -> {losses[-1]:.4f}; "
                f"equal weights on {ctx.world_size} rank(s) ({ctx.launcher}, {ctx.backend})"
            )


if __name__ == "__main__":
    main()

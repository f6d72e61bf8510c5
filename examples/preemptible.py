"""A job that saves when it is told to stop, requeues itself, and resumes where it was."""

import os
import signal
from pathlib import Path

from mlenv import env

env.stop_on(signal.SIGUSR1, signal.SIGTERM)  # first, since a signal may come during the imports

import torch
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader, TensorDataset

STEPS = env.declare("STEPS", int, default=300, doc="length of the run", same_on_all_ranks=True)
COMPILE = env.declare("COMPILE", bool, default=False, doc="use torch.compile")
CHECKPOINT = env.declare("CHECKPOINT", Path, default=Path("checkpoint.pt"), same_on_all_ranks=True)


def make_loader(first_step: int) -> DataLoader:
    """Load the batches from `first_step` on.

    A batch depends only on its step and rank, so a resumed run sees the same ones.
    """
    generator = torch.Generator().manual_seed(0)
    inputs = torch.randn(840, 8, generator=generator)
    indices = torch.randint(840, (STEPS.get(), env.get_world_size(), 20), generator=generator)
    batches = indices[first_step:, env.get_rank()].tolist()
    dataset = TensorDataset(inputs, inputs[:, :1].sin())
    return DataLoader(dataset, batch_sampler=batches, num_workers=2)


@env.master_only
def save(state: dict) -> None:
    """Write the checkpoint. It gets its name only when it is whole."""
    unfinished = CHECKPOINT.get().with_suffix(".part")
    torch.save(state, unfinished)
    os.replace(unfinished, CHECKPOINT.get())


def main() -> None:
    with env.init() as ctx:
        torch.manual_seed(0)
        network = nn.Sequential(nn.Linear(8, 32), nn.Tanh(), nn.Linear(32, 1)).to(ctx.device)
        optimizer = torch.optim.AdamW(network.parameters())
        step = 0
        if CHECKPOINT.get().exists():
            state = torch.load(CHECKPOINT.get(), map_location=ctx.device, weights_only=True)
            network.load_state_dict(state["network"])
            optimizer.load_state_dict(state["optimizer"])
            step = state["step"]
            env.print_master(f"resumed at step {step}", flush=True)
        model = DistributedDataParallel(network)
        if COMPILE.get():
            model.compile()

        for inputs, targets in make_loader(step):
            loss = nn.functional.mse_loss(model(inputs.to(ctx.device)), targets.to(ctx.device))
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            step += 1
            if step % 50 == 1:
                mean = env.all_reduce(loss, "mean")
                env.print_master(f"step {step}: loss {mean:.4f}", flush=True)
            if env.should_stop(step):
                break

        save({"network": network.state_dict(), "optimizer": optimizer.state_dict(), "step": step})
        if step < STEPS.get():
            print(f"rank {ctx.rank} stopped at step {step}: {env.get_stop_reason()}\n", end="")
            env.requeue()
        else:
            env.print_master(f"finished {step} steps")


if __name__ == "__main__":
    main()

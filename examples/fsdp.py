"""FSDP2 on a device mesh, with distributed checkpoints. It resumes after a stop or a crash."""

import os
import shutil
import signal
from pathlib import Path

from mlenv import env

env.stop_on(signal.SIGUSR1, signal.SIGTERM)  # first, since a signal may come during the imports

import torch
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.utils.data import DataLoader, TensorDataset

STEPS = env.declare("STEPS", int, default=300, doc="length of the run", same_on_all_ranks=True)
COMPILE = env.declare("COMPILE", bool, default=False, doc="use torch.compile")
SAVE_EVERY = env.declare("SAVE_EVERY", int, default=100, same_on_all_ranks=True)
CHECKPOINTS = env.declare("CHECKPOINTS", Path, default="checkpoints", same_on_all_ranks=True)


def make_loader(first_step: int) -> DataLoader:
    """Load the batches from `first_step` on.

    A batch depends only on its step and rank, so a resumed run sees the same ones.
    """
    generator = torch.Generator().manual_seed(0)
    inputs = torch.randn(840, 8, generator=generator)
    indices = torch.randint(840, (STEPS.get(), env.get_world_size(), 20), generator=generator)
    batches = indices[first_step:, env.get_rank()].tolist()
    dataset = TensorDataset(inputs, inputs[:, :4].sin())
    return DataLoader(dataset, batch_sampler=batches, num_workers=1)


def save(model: nn.Module, optimizer: torch.optim.Optimizer, step: int) -> None:
    """Write a checkpoint. It gets its name only when it is whole."""
    weights, moments = get_state_dict(model, optimizer)
    unfinished = CHECKPOINTS.get() / "unfinished"
    with env.master_first():
        if env.is_master():
            shutil.rmtree(unfinished, ignore_errors=True)
    dcp.save({"model": weights, "optimizer": moments}, checkpoint_id=unfinished)
    if env.is_master():
        os.rename(unfinished, CHECKPOINTS.get() / f"step-{step}")


def resume(model: nn.Module, optimizer: torch.optim.Optimizer) -> int:
    """Load the latest checkpoint, and return its step, or 0 if there is none."""
    steps = [int(path.name.removeprefix("step-")) for path in CHECKPOINTS.get().glob("step-*")]
    step = env.broadcast(max(steps, default=0))  # rank 0's, so that all load the same one
    if step > 0:
        weights, moments = get_state_dict(model, optimizer)
        state = {"model": weights, "optimizer": moments}
        dcp.load(state, checkpoint_id=CHECKPOINTS.get() / f"step-{step}")
        set_state_dict(model, optimizer, model_state_dict=weights, optim_state_dict=moments)
        env.print_master(f"resumed at step {step}", flush=True)
    return step


def main() -> None:
    with env.init() as ctx:
        mesh = init_device_mesh(ctx.device.type, (ctx.world_size,), mesh_dim_names=("dp",))
        torch.manual_seed(0)
        model = nn.Sequential(nn.Linear(8, 32), nn.Tanh(), nn.Linear(32, 4))
        if COMPILE.get():
            # With the Tanh compiled too, torch 2.16 rounds a run's first step unlike later ones.
            for layer in (model[0], model[2]):
                layer.compile()
        for module in (model[0], model[2], model):
            fully_shard(module, mesh=mesh)
        optimizer = torch.optim.AdamW(model.parameters())

        step = resume(model, optimizer)
        for inputs, targets in make_loader(step):
            loss = nn.functional.mse_loss(model(inputs.to(ctx.device)), targets.to(ctx.device))
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
            step += 1
            if step % 50 == 1:
                mean = env.all_reduce(loss.item(), "mean", group=mesh["dp"])
                env.print_master(f"step {step}: loss {mean:.4f}", flush=True)
            is_stopping = env.should_stop(step) and step < STEPS.get()
            if is_stopping or step % SAVE_EVERY.get() == 0 or step == STEPS.get():
                save(model, optimizer, step)
            if is_stopping:
                env.print_master(f"stopped at step {step}: {env.get_stop_reason()}")
                env.requeue()  # unless somebody has cancelled the job
                return

        norm = env.all_reduce(model[0].weight.norm(), "mean")  # of the whole, sharded tensor
        env.print_master(f"finished {step} steps; the first layer's norm is {norm:.6f}")


if __name__ == "__main__":
    main()

"""Leaves its findings in a file named `checked`."""

import os

import ray
import ray.train
import ray.train.torch

from mlenv import env

HERE = os.getcwd()


def work():
    from checker import check

    context = ray.train.get_context()
    line = check(context.get_world_rank(), 2, context.get_local_rank())
    assert env.get_local_world_size() == context.get_local_world_size()
    with open(f"{HERE}/checked", "a") as file:
        file.write(line)


ray.init(
    num_cpus=4,
    include_dashboard=False,
    object_store_memory=100_000_000,
    _node_ip_address="10.77.0.1",
)
ray.train.torch.TorchTrainer(
    work,
    scaling_config=ray.train.ScalingConfig(num_workers=2),
    run_config=ray.train.RunConfig(storage_path=HERE),
).fit()

"""with_children.py TORCHRUN...: what a rank's children see."""

import subprocess
import sys

import torch

from mlenv import ConfigError, env


def look(_):
    try:
        env.init()
    except ConfigError as error:
        seen = env.topology(), env.is_initialized(), "DataLoader" in str(error)
    env.set_dist(0, None, 1, None, None, None)
    with env.init() as ctx:
        torch.distributed.all_reduce(torch.ones(1))
        return seen, (ctx.world_size, ctx.local_rank, env.get_rank())


if __name__ == "__main__":
    with env.init() as ctx:
        for method in ("fork", "spawn"):
            options = {"collate_fn": look, "multiprocessing_context": method}
            loader = torch.utils.data.DataLoader([0], num_workers=1, timeout=60, **options)
            assert list(loader) == [((env.topology(), False, True), (1, 0, 0))]
        env.barrier()
        if ctx.is_master:
            code = "import mlenv; t = mlenv.topology(); print(t.launcher, t.world_size)"
            subprocess.run(
                [*sys.argv[1:], "--standalone", "--no-python", sys.executable, "-c", code]
            )

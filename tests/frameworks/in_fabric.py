"""in_fabric.py STRATEGY"""

import os
import sys

from checker import check, numbers
from lightning.fabric import Fabric


def work(fabric):
    check(fabric.global_rank, fabric.world_size, fabric.local_rank)


if __name__ == "__main__":
    if "LOCAL_RANK" in os.environ:  # a child, which has no group yet
        assert numbers() == (int(os.environ["LOCAL_RANK"]), 2, int(os.environ["LOCAL_RANK"]))
    Fabric(accelerator="cpu", devices=2, strategy=sys.argv[1]).launch(work)

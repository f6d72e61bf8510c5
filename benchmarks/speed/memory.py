"""The memory of a whole launch."""

import contextlib
import os
import re
from pathlib import Path

import torch.distributed as dist


def summed_pss() -> float:
    """Add up every process below the benchmark's own."""
    parents = {}
    for stat in Path("/proc").glob("[0-9]*/stat"):
        with contextlib.suppress(OSError):
            parents[stat.parent.name] = stat.read_text().rpartition(")")[2].split()[1]
    family = [os.environ["BENCHMARK"]]
    for member in family:
        family += [pid for pid, parent in parents.items() if parent == member]
    rollups = [Path(f"/proc/{pid}/smaps_rollup").read_text() for pid in family[1:]]
    return sum(int(re.search(r"Pss: +(\d+)", text)[1]) for text in rollups) / 1024


def report() -> None:
    """On every rank: print it in MiB, while all of them still run."""
    dist.barrier()
    if dist.get_rank() == 0:
        print(summed_pss())
    dist.barrier()

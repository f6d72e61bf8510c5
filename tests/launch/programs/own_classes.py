"""Gets instances of its own class back from workers that do not fork."""

import dataclasses
import multiprocessing

import torch


@dataclasses.dataclass
class Batch:
    items: object


if __name__ == "__main__":
    options = {"num_workers": 1, "collate_fn": Batch, "multiprocessing_context": "spawn"}
    (loaded,) = torch.utils.data.DataLoader([1], timeout=120, **options)
    with multiprocessing.get_context("spawn").Pool(1) as pool:
        (mapped,) = pool.map_async(Batch, [2]).get(60)
    print(loaded, mapped)

"""Defines a dataset, and has no `__main__` guard, so a worker must not import it."""

import pickle
import sys
from multiprocessing.reduction import ForkingPickler
from typing import NamedTuple

from torch.utils.data import DataLoader, Dataset

import mlenv

offset = None


class Sample(NamedTuple):
    value: int


class Data(Dataset):
    def __len__(self):
        return 2

    def __getitem__(self, index):
        return Sample(index + offset)


def open_shard(worker):
    global offset
    offset = 10


def first(batch):
    return batch[0]


def load():
    options = {"worker_init_fn": open_shard, "multiprocessing_context": sys.argv[1]}
    samples = list(DataLoader(Data(), num_workers=1, collate_fn=first, **options))
    assert [type(sample) for sample in samples] == [Sample] * 2 and offset is None
    return samples, bytes(ForkingPickler.dumps(samples[0]))


((samples, as_in_a_queue),) = mlenv.spawn(load, 1, time_limit=150)
assert samples == [Sample(10), Sample(11)]
assert type(pickle.loads(as_in_a_queue)) is Sample

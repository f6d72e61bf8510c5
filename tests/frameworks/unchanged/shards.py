"""The data of the programs beside it, none of which knows of mlenv.

Reading it takes LONG seconds in all. In the first attempt, the ranks in HUNG hang on the way, and
those in CRASHED raise.
"""

import os
import time

import torch

STEPS = 20
BATCH = 2
RANK = int(os.environ["RANK"])
SIZE = int(os.environ["WORLD_SIZE"])
IS_FIRST_ATTEMPT = os.environ["TORCHELASTIC_RESTART_COUNT"] == "0"
HANGS = IS_FIRST_ATTEMPT and str(RANK) in os.environ.get("HUNG", "")
CRASHES = IS_FIRST_ATTEMPT and str(RANK) in os.environ.get("CRASHED", "")
PAUSE = float(os.environ.get("LONG", 0)) / (STEPS * BATCH)


def read_shard(seconds):
    time.sleep(seconds)  # asleep


class Shards(torch.utils.data.Dataset):
    def __init__(self):
        self.rows = torch.randn(STEPS * BATCH * SIZE, 8, generator=torch.Generator().manual_seed(0))
        self.reads = 0

    def __len__(self):
        return len(self.rows)

    def __getitem__(self, index):
        self.reads += 1
        if CRASHES and self.reads > 5 * BATCH:
            raise KeyError("label")
        read_shard(600 if HANGS and self.reads > 5 * BATCH else PAUSE)
        return self.rows[index]


def own_batches():
    data = Shards()
    sampler = torch.utils.data.DistributedSampler(data, SIZE, RANK)
    return torch.utils.data.DataLoader(data, BATCH, sampler=sampler)


def network():
    torch.manual_seed(0)
    return torch.nn.Sequential(torch.nn.Linear(8, 8), torch.nn.Dropout(), torch.nn.Linear(8, 1))


def report(parameters):
    total = sum(each.detach().double().square().sum().item() for each in parameters)
    os.write(1, f"\nRESULT of rank {RANK}: {total!r}\n".encode())
    # Under any launcher, a rank aborts if gloo's thread frees the last tensor while Python exits.
    time.sleep(0.5)

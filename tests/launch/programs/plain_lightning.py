"""A Lightning script that knows nothing of mlenv. It resumes from its last checkpoint.

Its Nth argument is what befalls its data in the Nth attempt: `hang@HOST`, `hang@all` or
`crash@HOST`.
"""

import os
import socket
import sys
import time

import lightning
import torch
from lightning.pytorch.callbacks import ModelCheckpoint

restarts = int(os.environ["TORCHELASTIC_RESTART_COUNT"])
faults = sys.argv[1:]
fault, _, victim = (faults[restarts] if restarts < len(faults) else "").partition("@")


class Shards(torch.utils.data.Dataset):
    def __init__(self):
        self.reads = 0

    def __len__(self):
        return 1000

    def __getitem__(self, index):
        self.reads += 1
        if self.reads == 6 and victim in ("all", socket.gethostname()):
            if fault == "crash":
                raise RuntimeError("uncorrectable ECC error")
            time.sleep(3600)
        return torch.full((4,), index / 1000)


class Model(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.layer = torch.nn.Linear(4, 1)

    def on_train_start(self):
        self.print(f"training from step {self.global_step} on {self.trainer.world_size} ranks")

    def training_step(self, batch):
        return (self.layer(batch) - batch.mean()).square().mean()

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.1)


trainer = lightning.Trainer(
    accelerator="cpu",
    strategy="ddp",
    devices=int(os.environ["LOCAL_WORLD_SIZE"]),
    num_nodes=int(os.environ["GROUP_WORLD_SIZE"]),
    max_steps=40,
    callbacks=[ModelCheckpoint("checkpoints", every_n_train_steps=3, save_last=True)],
    logger=False,
    enable_progress_bar=False,
    enable_model_summary=False,
)
trainer.fit(Model(), torch.utils.data.DataLoader(Shards()), ckpt_path="last")
trainer.print(f"finished {trainer.global_step} steps")

import shards
import torch
from accelerate import Accelerator

accelerator = Accelerator(cpu=True)
model = shards.network()
optimizer = torch.optim.AdamW(model.parameters())
batches = torch.utils.data.DataLoader(shards.Shards(), shards.BATCH)
model, optimizer, batches = accelerator.prepare(model, optimizer, batches)
for batch in batches:
    accelerator.backward(model(batch).square().mean())
    optimizer.step()
    optimizer.zero_grad()
accelerator.save_state("checkpoint")
shards.report(model.parameters())
accelerator.end_training()

import lightning
import shards
import torch


class Model(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.network = shards.network()

    def training_step(self, batch):
        loss = self.network(batch).square().mean()
        self.log("loss", loss, sync_dist=True)
        return loss

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters())


model = Model()
trainer = lightning.Trainer(
    accelerator="cpu", strategy="ddp", devices=shards.SIZE, max_epochs=1, logger=False
)
trainer.fit(model, torch.utils.data.DataLoader(shards.Shards(), shards.BATCH))
shards.report(model.parameters())

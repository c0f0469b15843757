"""A user's own LightningModule. As a script, this trains and tests it with the DDP strategy named."""

import sys
from collections import defaultdict

import torch
from pytorch_lightning import LightningModule, Trainer, seed_everything
from torch import nn

from irmanet.training import RadiographDataModule

TINY = ("data.images=48", "scheme=directional", "input=original", "input.size=32", "recipe.batch_size=8")
STILL = ("augment.rotation=0", "augment.shift=0", "augment.zoom=0", "recipe=default")


class Recorder(LightningModule):
    """A linear classifier that keeps its batches, by split and epoch."""

    def __init__(self, lr=0.01):
        super().__init__()
        self.lr, self.layer, self.batches = lr, nn.Linear(32, 16), defaultdict(list)

    def forward(self, images):
        return self.layer(images.mean((1, 2)))

    def step(self, split, batch):
        images, targets = batch
        self.batches[split, self.current_epoch].append((images.cpu(), targets.cpu()))
        return nn.functional.cross_entropy(self(images), targets)

    def training_step(self, batch):
        return self.step("train", batch)

    def validation_step(self, batch):
        self.step("val", batch)

    def test_step(self, batch):
        self.step("test", batch)
        self.log("brightness", batch[0].mean(), batch_size=len(batch[0]), sync_dist=True)

    def on_test_end(self):
        torch.save(dict(self.batches), f"batches-{self.global_rank}.pt")

    def on_train_end(self):
        if self.trainer.world_size > 1:
            torch.save(dict(self.batches), f"training-{self.global_rank}.pt")

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), self.lr)


def positions(data, batches):
    """The record that each image of these batches shows, which takes images that are not augmented."""
    known = {row.tobytes(): at for at, row in enumerate(data.rows)}
    return [
        known[(image * 255).round().byte().numpy().tobytes()] for images, _ in batches for image in images
    ]


if __name__ == "__main__":
    data = RadiographDataModule.from_overrides(*TINY, *STILL, "trainer.accelerator=cpu", batch_size=11)
    trainer = Trainer(accelerator="cpu", devices=2, strategy=sys.argv[1], max_epochs=2, logger=False)
    seed_everything(trainer.global_rank + 1)
    trainer.fit(module := Recorder(), data)
    metrics = trainer.test(module, data)
    if trainer.is_global_zero:
        torch.save(metrics, "metrics.pt")

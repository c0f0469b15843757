"""Subclasses of the LightningModules, as users write them, and as they get them wrong."""

import torch
from torch import nn
from torch.nn import functional as F
from torchmetrics.classification import MulticlassAUROC

from irmanet.training import Autoencoder, Classifier, MLPHead


class _Projecting:
    """Adds a term on the embeddings, with weights of its own."""

    def shared_step(self, inputs, targets):
        step = super().shared_step(inputs, targets)
        spread = self.projection(step["embeddings"]).square().mean()
        return step | {"loss": step["loss"] + self.weight * spread, "spread": spread}


class Projecting(_Projecting, Classifier):
    def __init__(self, *args, weight=0.1, note=None, **kwargs):
        super().__init__(*args, **kwargs)
        self.weight, self.projection = weight, nn.Linear(self.embedding_width, 4)


class ProjectingAutoencoder(_Projecting, Autoencoder):
    def __init__(self, weight=0.1, **kwargs):
        super().__init__(**kwargs)
        self.save_hyperparameters()
        self.weight, self.projection = weight, nn.Linear(self.embedding_width, 4)


class ProjectingMLP(_Projecting, MLPHead):
    def __init__(self, in_features, num_classes, weight=0.1):
        super().__init__(in_features, num_classes)
        self.weight, self.projection = weight, nn.Linear(self.embedding_width, 4)
        self.register_buffer("steps", torch.tensor(0))

    def on_before_optimizer_step(self, optimizer):
        self.steps += 1

    def configure_metrics(self, split):
        metrics = super().configure_metrics(split)
        return metrics | {"auroc": MulticlassAUROC(self.num_classes, validate_args=False)}


class OwnStep(Classifier):
    def training_step(self, batch, batch_idx):
        loss = F.cross_entropy(self(batch[0]), batch[1])
        self.log("mine", loss + 0 * self.trainer.max_steps)
        return loss


class Negated(Classifier):
    def forward(self, inputs):
        return super().forward(1 - inputs)


class OwnHead(Classifier):
    def __init__(self, **kwargs):
        super().__init__(**kwargs)
        self.head.append(nn.Linear(self.num_classes, self.num_classes))


class Misspelt(Classifier):
    def shared_step(self, inputs, targets):
        return {"loss": super().shared_step(inputs, targets)["embedding"].mean()}


class EachImage(Classifier):
    def shared_step(self, inputs, targets):
        return {"loss": F.cross_entropy(self(inputs), targets, reduction="none")}


class Detached(Classifier):
    def training_step(self, batch, batch_idx):
        return torch.ones(())


class Manual(Classifier):
    def __init__(self, **kwargs):
        super().__init__(**kwargs)
        self.automatic_optimization = False

"""Train, test and reload a subclass under your own Trainer. Arguments are overrides, such as data=irma."""

import sys

from pytorch_lightning import Trainer, seed_everything

from irmanet.training import Classifier, RadiographDataModule


class ConfidencePenalty(Classifier):
    def __init__(self, *args, strength=0.1, **kwargs):
        super().__init__(*args, **kwargs)
        self.strength = strength

    def shared_step(self, inputs, targets):
        step = super().shared_step(inputs, targets)
        logs = step["logits"].float().log_softmax(1)
        entropy = -(logs.exp() * logs).sum(1).mean()  # Becomes train_entropy, val_entropy and test_entropy.
        return step | {"loss": step["loss"] - self.strength * entropy, "entropy": entropy}


seed_everything(0)
data = RadiographDataModule.from_overrides("model=timm", "scheme=anatomical", "input.size=96", *sys.argv[1:])
trainer = Trainer(max_epochs=4, devices=1)
trainer.fit(ConfidencePenalty("resnet18", num_classes=len(data.classes), strength=0.2), data)
model = ConfidencePenalty.load_from_checkpoint(trainer.checkpoint_callback.best_model_path, weights_only=True)
trainer.test(model, data)
model.to_annotator(data).save("outputs/own_model")  # For `irmanet predict outputs/own_model IMAGE`.

"""The Radon autoencoder and its MLP under your own Trainer. Arguments are overrides, such as data=irma."""

import sys

from pytorch_lightning import Trainer, seed_everything

from irmanet.training import Autoencoder, MLPHead, RadiographDataModule


class SparseAutoencoder(Autoencoder):
    def shared_step(self, inputs, targets):
        step = super().shared_step(inputs, targets)
        activity = step["embeddings"].abs().mean()
        return step | {"loss": step["loss"] + 0.01 * activity, "activity": activity}


seed_everything(0)
data = RadiographDataModule.from_overrides("model=autoencoder", "scheme=anatomical", *sys.argv[1:])
trainer = Trainer(max_epochs=10, devices=1)
trainer.fit(SparseAutoencoder(data.input_shape[0], hidden=[512]), data)
autoencoder = SparseAutoencoder.load_from_checkpoint(trainer.checkpoint_callback.best_model_path)

trainer = Trainer(max_epochs=20, devices=1)
trainer.fit(MLPHead.from_autoencoder(autoencoder, num_classes=len(data.classes)), data)
model = MLPHead.load_from_checkpoint(trainer.checkpoint_callback.best_model_path, weights_only=True)
trainer.test(model, data)
model.to_annotator(data).save("outputs/own_radon_model")  # For `irmanet predict` and `irmanet index`.

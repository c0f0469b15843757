"""The peer of ``train``, as fastai's tutorial writes it: ``TABLE NETWORK SIZE EPOCHS OUT.json``.

The table has the columns image, irma_code and split. fastai trains on all training images and validates on
none, so it loses neither images nor time to validation.
"""

import json
import sys
import time
from pathlib import Path

import pandas as pd
from fastai.vision.all import (
    CategoryBlock,
    ColReader,
    DataBlock,
    ImageBlock,
    IndexSplitter,
    Resize,
    aug_transforms,
    set_seed,
    vision_learner,
)

if __name__ == "__main__":
    table, network, size, epochs, out = sys.argv[1:]
    set_seed(0)
    rows = pd.read_csv(table, dtype=str)
    train, test = rows[rows.split == "train"], rows[rows.split == "test"]
    loaders = DataBlock(
        (ImageBlock, CategoryBlock),
        get_x=ColReader("image"),
        get_y=ColReader("irma_code"),
        splitter=IndexSplitter([]),
        item_tfms=Resize(int(size), "squish"),  # The whole radiograph, as input=original shows it.
        batch_tfms=aug_transforms(do_flip=False),  # IRMA codes tell left from right.
    ).dataloaders(train, num_workers=0)
    learner = vision_learner(loaders, network)
    began = time.process_time()
    rate = learner.lr_find(show_plot=False).valley
    finder_seconds = time.process_time() - began
    learner.fine_tune(int(epochs), rate)
    probabilities, _ = learner.get_preds(dl=loaders.test_dl(test))
    right = test.irma_code == list(loaders.vocab[probabilities.argmax(1).tolist()])
    Path(out).write_text(json.dumps({"accuracy": right.mean(), "rate": rate, "finder": finder_seconds}))

"""The peer of ``predict``, as a researcher would write it: ``FOLDER NETWORK SIZE OUT.csv``."""

import csv
import sys
from pathlib import Path

import numpy as np
import pydicom
import timm
import torch
from PIL import Image


class Radiographs(torch.utils.data.Dataset):
    def __init__(self, paths, size):
        self.paths, self.size = paths, size

    def __len__(self):
        return len(self.paths)

    def __getitem__(self, number):
        dataset = pydicom.dcmread(self.paths[number])
        image = Image.fromarray(dataset.pixel_array.astype(np.float32))
        small = np.array(image.resize((self.size, self.size), Image.Resampling.BILINEAR))
        shown = ((small - dataset.WindowCenter) / dataset.WindowWidth + 0.5).clip(0, 1)
        return torch.from_numpy(shown).float().expand(3, -1, -1)


if __name__ == "__main__":
    folder, name, size, out = sys.argv[1:]
    paths, network = sorted(Path(folder).glob("*.dcm")), timm.create_model(name, num_classes=12).eval()
    loader = torch.utils.data.DataLoader(Radiographs(paths, int(size)), batch_size=16, num_workers=2)
    with torch.no_grad(), Path(out).open("w", newline="") as file:
        labels = [label for batch in loader for label in network(batch).argmax(1).tolist()]
        csv.writer(file).writerows(zip(paths, labels, strict=True))

"""What audit and suggest cost beyond reading and embedding, on synthetic embeddings and hashes."""

import io
import tempfile
import time
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import torch
from PIL import Image

from benchmarks.measuring import in_new_process, megabytes, peak_megabytes
from irmanet.archive.curation.archive import Archive
from irmanet.archive.curation.audit import audit
from irmanet.archive.curation.reporting import write_audit
from irmanet.archive.curation.suggest import suggest
from irmanet.data.records import Record
from irmanet.data.sources import FolderSource
from irmanet.irma import Scheme

WIDTH, CLASSES = 1920, 20


class SyntheticArchive(Archive):
    final_width = 384
    recipe = SimpleNamespace(field_size=168, upright_size=98)

    def __init__(self, count):
        random = np.random.default_rng(0)
        self._classes, self._centres = random.integers(CLASSES, size=count), torch.randn(CLASSES, 8, WIDTH)
        labels = np.where(random.random(count) < 0.05, 0, self._classes)
        self.unreadable = []
        self.records = [
            Record(
                str(at), "", Path(), {"label": str(label)}, content=str(at), perceptual_hash=random.bytes(128)
            )
            for at, label in enumerate(labels)
        ]
        Image.effect_noise((192, 192), 8).save(buffer := io.BytesIO(), "JPEG")
        self.jpeg = buffer.getvalue()

    def features(self, size, positions, alterations=0):
        rows = torch.randn(len(positions), WIDTH, dtype=torch.float16)
        classes, numbers = self._classes[list(positions)], np.broadcast_to(alterations, len(rows))
        for at in range(0, len(rows), 1024):
            rows[at : at + 1024] += self._centres[classes[at : at + 1024], numbers[at : at + 1024].tolist()]
        return rows

    def file_sizes(self, records):
        return [(1, 1)] * len(records)

    def thumbnails(self, records):
        return [self.jpeg] * len(records)


def measure(command, count):
    before, began = megabytes("VmRSS"), time.perf_counter()
    archive, scheme, page = SyntheticArchive(count), Scheme(name="column", column="label"), ""
    if command == "audit":
        with tempfile.TemporaryDirectory() as folder:
            source = FolderSource(name="folder", root=Path(folder))
            write_audit(Path(folder), audit(archive, scheme), source, scheme, lambda _: archive.jpeg)
            page = f"; its page has {Path(folder, 'audit.html').stat().st_size / 1e6:.1f} MB"
    else:
        labels = {at: record.labels["label"] for at, record in enumerate(archive.records[:100])}
        suggest(archive.features(archive.recipe.field_size, range(count)), labels, 20, 0)
    seconds, memory = time.perf_counter() - began, peak_megabytes() - before
    return (
        f"{command}, {count:,} images: {seconds:.0f} s and {memory:.0f} MB, "
        f"for embeddings of {count * WIDTH * 2 / 1e6:.0f} MB{page}"
    )


if __name__ == "__main__":
    for command in ("audit", "suggest"):
        for count in (10_000, 100_000):
            print(in_new_process(measure, command, count), flush=True)

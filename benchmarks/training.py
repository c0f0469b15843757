"""Training beside a usual Lightning script and a bare loop, and a sweep beside separate runs."""

import tempfile
from contextlib import chdir, suppress
from functools import partial
from pathlib import Path
from unittest.mock import patch

import irmanet.launch  # noqa: F401  First, so that all three loops get the same memory allocator.

# isort: split
import numpy as np
import pytorch_lightning as pl
import skimage
import timm
import torch
from PIL import Image
from torch.nn import functional as F
from torchvision.transforms import v2

from benchmarks.images import write_archive
from benchmarks.measuring import compare, cost_of, device, in_new_process, now, seconds
from benchmarks.measuring import irmanet as command
from irmanet.core.files import read_csv
from irmanet.core.hardware import Hardware
from irmanet.launch.hydra.composing import compose_launch
from irmanet.models.backbone import Backbone
from irmanet.training.base import TrainingModule
from irmanet.training.batches import Draw
from irmanet.training.datamodule import RadiographDataModule

SIZE, BATCH, CLASSES = 299, 32, 192
# Steps to warm up with, and steps in all. On a CPU one takes seconds.
WARM_UP, STEPS = (20, 120) if device().type == "cuda" else (2, 8)
SCHEMES = ("technical", "directional", "anatomical", "biological", "irma")


def training():
    with tempfile.TemporaryDirectory() as folder, chdir(folder):
        table = write_archive(Path(folder), (STEPS + 4) * BATCH * 8 // 7, 512)
        ours, usual, bare = (in_new_process(loop, table) for loop in (_irmanet, _usual_script, _bare_loop))
    work = f"Inception-v3 training, {SIZE} px, batch {BATCH}, {torch.get_num_threads()} threads, an image"
    compare(work, ours, usual, "a usual Lightning script")
    compare(work, ours, bare, "a bare loop")


def batches():
    """What a step does beyond a bare loop. It takes as long in bfloat16, where the network is faster."""
    (job,) = compose_launch(["model=inception_v3"], multirun=False).jobs
    rows, classes = np.zeros((BATCH, 3, SIZE, SIZE), np.uint8), np.zeros(BATCH, np.int64)
    everything, augment = np.arange(BATCH), job.config.method.augment.build(SIZE, 3)
    data = RadiographDataModule.for_stage(
        rows, classes, everything, everything, batch_size=BATCH, seed=0, mirror_targets=classes
    )
    backbone = Backbone("inception_v3", SIZE, 2).to(device())

    def send():
        return data.load(Draw(everything, 0), device())[0]

    images = send()
    parts = {
        "mirroring and scaling": send,
        "augmenting": partial(augment, images),
        "normalising": partial(backbone.normalised, images),
    }
    times = ", ".join(f"{name} {seconds(work, 21) * 1000:.0f} ms" for name, work in parts.items())
    print(f"A batch of {BATCH} at {SIZE} px: {times}", flush=True)


def paper_steps():
    """The annotation paper's training, worked out from some steps of each phase."""
    with tempfile.TemporaryDirectory() as folder, chdir(folder):
        table = write_archive(Path(folder), (STEPS + 4) * BATCH * 8 // 7, 512)
        head, whole = (
            in_new_process(_time_command, table, "recipe=slim", f"recipe.head.steps={steps}") * BATCH
            for steps in (1000, 0)
        )
    steps = f"{head * 1000:.1f} ms a step of the head, {whole * 1000:.1f} ms of the whole network"
    print(f"recipe=slim: {steps}; its 11,000 steps come to {(1000 * head + 10_000 * whole) / 60:.1f} min")


class _Clock:
    """Waits for a GPU only before the first and after the last timed step, so that steps can overlap."""

    def __init__(self):
        self._sizes, self.seconds_an_image = [], None

    def start_step(self, images):
        if len(self._sizes) == WARM_UP:
            self._began = now()
        self._sizes.append(images)
        if len(self._sizes) == STEPS:
            self.seconds_an_image = (now() - self._began) / sum(self._sizes[WARM_UP:-1])


def _irmanet(table):
    recipe = (f"recipe.batch_size={BATCH}", "recipe.head.cached=false", "recipe.head.epochs=0")
    return _time_command(table, f"input.size={SIZE}", "split.validation=0", *recipe, "recipe.head.steps=0")


def _time_command(table, *overrides):
    """The real command, stopped once it is timed."""
    clock, start_step = _Clock(), TrainingModule.on_train_batch_start

    def timed(module, batch, number):
        clock.start_step(len(batch[0]))
        start_step(module, batch, number)
        if clock.seconds_an_image:
            raise SystemExit

    with patch.object(TrainingModule, "on_train_batch_start", timed), suppress(SystemExit):
        command("train", "data=table", f"data.file={table}", "model.pretrained=false", *overrides)
    return clock.seconds_an_image


def _bare_loop(_table):
    precision = Hardware(accelerator="auto", devices=1, precision="auto", compile=None).chosen_precision
    layout = {"device": device(), "memory_format": torch.channels_last}
    network = timm.create_model("inception_v3", num_classes=CLASSES).to(**layout)
    optimiser = torch.optim.AdamW(network.parameters(), fused=True)
    images = torch.rand(BATCH, 3, SIZE, SIZE).to(**layout)
    classes, clock = torch.randint(CLASSES, (BATCH,), device=device()), _Clock()
    for _ in range(STEPS):
        clock.start_step(BATCH)
        with torch.autocast(device().type, torch.bfloat16, enabled=precision == "bf16-mixed"):
            loss = F.cross_entropy(network(images), classes)
        optimiser.zero_grad()
        loss.backward()
        optimiser.step()
    return clock.seconds_an_image


class _EnhancedImages(torch.utils.data.Dataset):
    def __init__(self, table):
        self.paths = [table.parent / row["image"] for row in read_csv(table)] * 2
        self.transform = v2.Compose([v2.Resize((SIZE, SIZE)), v2.RandomAffine(8, (0.05, 0.05), (0.9, 1.1))])

    def __len__(self):
        return len(self.paths)

    def __getitem__(self, number):
        image = np.asarray(Image.open(self.paths[number]), dtype=np.float32) / 255
        denoised = skimage.restoration.denoise_nl_means(image, 9, 4, 0.05)
        layers = np.stack([image, denoised, skimage.exposure.equalize_adapthist(image)], dtype=np.float32)
        gap = image.shape[0] - image.shape[1]
        square = np.pad(layers, ((0, 0), (0, 0), (gap // 2, gap - gap // 2)), mode="wrap")
        return self.transform(torch.from_numpy(square)), number % CLASSES


class _UsualModule(pl.LightningModule):
    def __init__(self):
        super().__init__()
        self.network, self.clock = timm.create_model("inception_v3", num_classes=CLASSES), _Clock()

    def training_step(self, batch, number):
        self.clock.start_step(len(batch[0]))
        return F.cross_entropy(self.network(batch[0]), batch[1])

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters())


def _usual_script(table):
    workers, module = torch.get_num_threads(), _UsualModule()
    loader = torch.utils.data.DataLoader(
        _EnhancedImages(table), BATCH, shuffle=True, num_workers=workers, multiprocessing_context="fork"
    )
    quiet = dict.fromkeys(
        ("logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary"), False
    )
    pl.Trainer(max_steps=STEPS, devices=1, **quiet).fit(module, loader)
    return module.clock.seconds_an_image


def sweep():
    with tempfile.TemporaryDirectory() as folder, chdir(folder):
        table = write_archive(Path(folder), 400, 512)
        frozen = ("train", "data=table", f"data.file={table}", "recipe=frozen", "model.pretrained=false")
        together = cost_of(*frozen, "-m", f"scheme={','.join(SCHEMES)}", "output_root=sweep").seconds
        apart = sum(cost_of(*frozen, f"scheme={name}", f"output_root={name}").seconds for name in SCHEMES)
    work = "Five schemes on a frozen Inception-v3, 400 images, cache cold"
    compare(work, together, apart, "five runs that share nothing", "s")

"""Each op beside its peer, on the same images and one thread."""

import tempfile
from pathlib import Path

import cv2
import kornia
import numpy as np
import skimage
import torch

from benchmarks.images import write_archive
from benchmarks.measuring import compare, device, seconds
from irmanet import ops as ours
from irmanet.data import read_radiograph


def ops():
    torch.set_num_threads(1)
    cv2.setNumThreads(1)
    with tempfile.TemporaryDirectory() as folder:
        files = sorted(write_archive(Path(folder), 64, 512).parent.rglob("*.png"))
        large = torch.cat([ours.pad_to_square(torch.tensor(read_radiograph(f))[None, None]) for f in files])
    small, few = ours.resize(large, 256), large[:4]

    def beside(work, images, op, peers):
        on_device = images.to(device())
        time = seconds(lambda: op(on_device)) / len(images)
        for name, peer in peers.items():
            compare(f"{work}, an image", time, seconds(lambda: peer(images), 3) / len(images), name)  # noqa: B023

    def each(function):
        return lambda images: [function(image[0].numpy()) for image in images]

    angles = np.arange(16) * 180 / 16
    radon = each(lambda image: skimage.transform.radon(image, angles, circle=False))
    beside("Radon, 256 px, 16 angles", small, ours.radon, {"scikit-image": radon})
    denoisers = {
        "scikit-image": each(lambda image: skimage.restoration.denoise_nl_means(image, 9, 4, 0.05, True)),
        "OpenCV": each(lambda image: cv2.fastNlMeansDenoising(skimage.img_as_ubyte(image), None, 13, 9, 9)),
    }
    beside("NL-means, 512 px", few, ours.nl_means, denoisers)
    hog = each(lambda image: skimage.feature.hog(image, 8, (32, 32), (1, 1)))
    beside("HOG, 256 px", small, ours.hog, {"scikit-image": hog})
    scales = [
        kornia.feature.DenseSIFTDescriptor(8, 4, size, rootsift=False, stride=4).to(device())
        for size in (4, 6, 8, 10)
    ]
    sift = {"kornia": lambda images: [scale(images.to(device())) for scale in scales]}
    beside("Dense SIFT, 512 px, four scales", few[:1], ours.dense_sift, sift)

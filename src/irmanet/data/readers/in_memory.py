"""Arrays, PIL images and pydicom data sets, read by the same rules as their files."""

import copy
from typing import TYPE_CHECKING, TypeAlias

import numpy as np
from PIL import Image, ImageOps

from irmanet.data.readers.decoding import Decoded, UnsupportedImageError, flattened, require_readable_size
from irmanet.data.readers.pictures import picture_pixels

if TYPE_CHECKING:
    from pydicom import Dataset
    from torch import Tensor

LoadedImage: TypeAlias = "np.ndarray | Tensor | Image.Image | Dataset"


def is_loaded_image(value: object) -> bool:
    """Whether a value is one image in memory. Arrays and data sets are iterable, like a list of images."""
    from pydicom import Dataset

    is_array = hasattr(value, "__array__") and np.asarray(value).dtype.kind in "biuf"
    return is_array or isinstance(value, Image.Image | Dataset)


def loaded_pixels(image: LoadedImage, reduced: bool = False) -> Decoded:
    """Convert an image in memory to grey in [0, 1], without changing the caller's object."""
    from pydicom import Dataset, FileMetaDataset

    from irmanet.data.readers.dicom.pixels import dicom_pixels

    if isinstance(image, Image.Image):
        require_readable_size(1, image.height, image.width)
        return Decoded(picture_pixels(ImageOps.exif_transpose(image)))
    if isinstance(image, Dataset):
        dataset = copy.deepcopy(image)
        dataset.file_meta = getattr(dataset, "file_meta", FileMetaDataset())
        return dicom_pixels(dataset, reduced)
    if not is_loaded_image(image):
        raise UnsupportedImageError("it is no path, array of numbers, PIL image or pydicom data set")
    return Decoded(_array_pixels(np.asarray(image)))


def _array_pixels(values: np.ndarray) -> np.ndarray:
    if values.ndim == 3 and 1 in (values.shape[0], values.shape[2]):
        values = values[0] if values.shape[0] == 1 else values[..., 0]
    if not values.size or not (values.ndim == 2 or (values.ndim == 3 and values.shape[2] in (3, 4))):
        raise UnsupportedImageError(
            f"an array has the shape (H, W), (H, W, 3) or (H, W, 4), and not {values.shape}; "
            "give several images as a list"
        )
    require_readable_size(1, *values.shape[:2])
    if values.dtype.kind == "b":
        values = values.astype(np.float32)
    if values.ndim == 2:
        return flattened(values)
    return flattened(values[..., :3], values[..., 3] if values.shape[2] == 4 else None)

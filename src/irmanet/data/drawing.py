"""Contact sheets and thumbnails, drawn with Pillow, which is quick and treats captions as plain text."""

import io
import os
import textwrap
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache
from pathlib import Path

import numpy as np
from PIL import Image, ImageDraw, ImageFont, ImageOps

from irmanet.core.files import replacing
from irmanet.core.pages import image_uri
from irmanet.data.readers.images import UnreadableImageError, read_working_copy

INK, RIGHT, WRONG = "#1f2933", "#1b6ca8", "#c8500a"  # Blue and orange stay apart for colour-blind readers.
# So do Okabe and Ito's colours.
COLOURS = ("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#7f7f7f", "#5d3a9b")
_GAP, _LINE, _CAPTION_LINES = 12, 15, 5


@dataclass(frozen=True)
class Tile:
    """A uint8 picture, grey or RGB, with lines of text below it."""

    pixels: np.ndarray
    caption: Sequence[str]
    colour: str = INK


@cache
def font(size: int) -> ImageFont.FreeTypeFont:
    import matplotlib  # Only for its font, which thumbnails do not need.

    path = Path(matplotlib.get_data_path(), "fonts", "ttf", "DejaVuSans.ttf")
    return ImageFont.truetype(path, size, layout_engine=ImageFont.Layout.BASIC)


def contact_sheet(title: str, rows: Sequence[Sequence[Tile]], side: int = 200) -> Image.Image:
    """Draw tiles in rows, each fitted into a square."""
    captions = [[_wrapped(tile.caption, side) for tile in row] for row in rows]
    heights = [side + _GAP + 4 + _LINE * max(map(len, row)) for row in captions]
    width = max(max(map(len, rows)) * (side + _GAP), round(font(16).getlength(title)) + _GAP) + _GAP
    top = 42
    sheet = Image.new("RGB", (width, top + sum(heights)), "white")
    draw = ImageDraw.Draw(sheet)
    draw.text((_GAP, _GAP), title, INK, font(16))
    for row, row_captions, height in zip(rows, captions, heights, strict=True):
        for column, (tile, lines) in enumerate(zip(row, row_captions, strict=True)):
            left = _GAP + column * (side + _GAP)
            sheet.paste(ImageOps.pad(Image.fromarray(tile.pixels), (side, side)), (left, top))
            if tile.colour != INK:
                draw.rectangle((left, top, left + side - 1, top + side - 1), outline=tile.colour, width=3)
            for number, line in enumerate(lines):
                draw.text((left, top + side + 3 + number * _LINE), line, tile.colour, font(12))
        top += height
    return sheet


def as_picture(values: np.ndarray, low: float, high: float, side: int = 200) -> np.ndarray:
    """A matrix of any shape as a grey square, from black at ``low`` to white at ``high``."""
    levels = ((values - low) / (high - low or 1)).clip(0, 1) * 255
    return np.asarray(Image.fromarray(levels.astype(np.uint8)).resize((side, side), Image.Resampling.BOX))


def pixels_or_blank(path: Path) -> np.ndarray:
    """An image's working copy, or a pale tile that says it is missing or unreadable. Black would mislead."""
    try:
        return read_working_copy(path)
    except UnreadableImageError:
        tile = Image.new("L", (200, 200), 230)
        words = "file not readable" if os.access(path, os.F_OK) else "file not found"
        ImageDraw.Draw(tile).text((100, 100), words, INK, font(16), anchor="mm")
        return np.asarray(tile)


def save_picture(picture: Image.Image, path: Path) -> None:
    with replacing(path) as partial:
        picture.save(partial, format="PNG", compress_level=1)


def _wrapped(caption: Sequence[str], side: int) -> list[str]:
    return [line for text in caption for line in textwrap.wrap(text, side // 7, max_lines=_CAPTION_LINES)]


def thumbnail(path: Path, side: int = 220) -> str:
    """A thumbnail of an image file, as a data URI for an ``img`` element."""
    picture, buffer = Image.fromarray(pixels_or_blank(path)), io.BytesIO()
    picture.thumbnail((side, side))
    picture.save(buffer, "JPEG", quality=85)
    return image_uri(buffer.getvalue(), "jpeg")

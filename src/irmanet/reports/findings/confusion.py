"""A confusion matrix that grows with its classes, so that 193 of them are as legible as six."""

from collections import Counter
from collections.abc import Mapping, Sequence

from PIL import Image, ImageColor, ImageDraw

from irmanet.reports.drawing import INK, RIGHT, WRONG, font

MOST_CLASSES = 250
_MARGIN, _TITLE = 12, 44
_LONGEST_NAME = 70


def confusion_matrix(pairs: Sequence[tuple[str, str]], names: Mapping[str, str]) -> Image.Image:
    """Draw counts of ``(truth, prediction)``, shaded by their share of the row.

    Args:
        names: What to write beside each class's row, in the order of the rows.
    """
    counts, images = Counter(pairs), Counter(truth for truth, _ in pairs)
    commonest = {
        label for label, _ in Counter(label for pair in pairs for label in pair).most_common(MOST_CLASSES)
    }
    places = {label: place for place, label in enumerate(label for label in names if label in commonest)}
    cell, text = (40, font(13)) if len(places) <= 20 else (20, font(11))
    captions = {label: names[label][:_LONGEST_NAME] for label in places}
    left = _MARGIN + 8 + round(max(map(text.getlength, captions.values())))
    top = _TITLE + 8 + round(max(text.getlength(label[:_LONGEST_NAME]) for label in places))
    title = "Test images by true class (rows) and predicted class (columns)"
    if len(places) < len(names):
        title += f", for the {len(places)} commonest of {len(names)} classes"
    extent = len(places) * cell
    width = max(left + extent, _MARGIN + round(font(16).getlength(title))) + _MARGIN
    picture = Image.new("RGB", (width, top + extent + _MARGIN), "white")
    column_heads = Image.new("RGB", (top - _TITLE, extent), "white")
    draw, draw_heads = ImageDraw.Draw(picture), ImageDraw.Draw(column_heads)
    draw.text((_MARGIN, _MARGIN), title, INK, font(16))
    for label, place in places.items():
        start = place * cell
        if place % 2:  # Stripes lead the eye from a cell to its names.
            draw.rectangle((_MARGIN, top + start, left + extent, top + start + cell - 1), "#f2f4f7")
        draw.text((left - 6, top + start + cell / 2), _one_line(captions[label]), INK, text, anchor="rm")
        draw_heads.text((6, start + cell / 2), _one_line(label[:_LONGEST_NAME]), INK, text, anchor="lm")
    for line in range(left, left + extent + 1, cell):
        draw.line((line, top, line, top + extent), "#dde1e6")
    picture.paste(column_heads.rotate(90, expand=True), (left, _TITLE))
    for (truth, prediction), count in counts.items():
        if truth in places and prediction in places:
            x, y = left + places[prediction] * cell, top + places[truth] * cell
            depth = 0.2 + 0.8 * count / images[truth]
            full = ImageColor.getrgb(RIGHT if truth == prediction else WRONG)
            draw.rectangle((x, y, x + cell, y + cell), tuple(round(255 - depth * (255 - c)) for c in full))
            draw.text((x + cell / 2, y + cell / 2), str(count), "white" if depth > 0.65 else INK, text, "mm")
    return picture


def _one_line(text: str) -> str:
    return " ".join(text.split())

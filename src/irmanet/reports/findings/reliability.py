"""The reliability plot."""

from collections.abc import Sequence
from pathlib import Path

from matplotlib.figure import Figure

from irmanet.evaluation.reliability import Band, calibration_error
from irmanet.files import replacing
from irmanet.reports.drawing import INK, RIGHT


def draw_reliability(bands: Sequence[Band], path: Path) -> None:
    """How often answers were right against their confidence, with the number of images at each dot."""
    figure = Figure((4.6, 4.6))
    panel = figure.add_axes((0.14, 0.11, 0.8, 0.8))
    panel.plot((0, 1), (0, 1), color=INK, linewidth=0.7, linestyle=":")
    most = max(band.images for band in bands)
    for band in bands:
        place = (band.confidence, band.accuracy)
        panel.plot(*place, "o", color=RIGHT, markersize=4 + 8 * (band.images / most) ** 0.5, clip_on=False)
        panel.annotate(str(band.images), place, (-8, 3), textcoords="offset points", ha="right", fontsize=8)
    panel.set(xlim=(0, 1), ylim=(0, 1), xlabel="Confidence", ylabel="Share of right answers")
    title = f"Calibration error {calibration_error(bands):.3f}; numbers count test images"
    panel.set_title(title, fontsize=10, pad=16)
    panel.spines[["top", "right"]].set_visible(False)
    with replacing(path) as partial:
        figure.savefig(partial, format="png", dpi=110, metadata={"Software": None})

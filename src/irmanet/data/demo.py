"""Synthetic radiographs drawn from soft shapes, for trying irmanet. They say nothing about real images."""

import math
from collections.abc import Callable
from pathlib import Path

import numpy as np
from PIL import Image

from irmanet.core.files import write_csv


class Film:
    """A picture to which shapes add density. Coordinates run from -1 to 1, and every shape is jittered."""

    def __init__(
        self,
        height: int,
        width: int,
        mirrored: bool,
        rng: np.random.Generator,
        zooms: tuple[float, float] = (0.92, 1.12),
    ) -> None:
        self._rng = rng
        y, x = np.meshgrid(np.linspace(-1, 1, height), np.linspace(-1, 1, width), indexing="ij")
        angle, zoom = rng.normal(0, 0.06), rng.uniform(*zooms)
        across, down = rng.normal(0, 0.04, 2)
        self._x = (x * math.cos(angle) - y * math.sin(angle) + across) * (-zoom if mirrored else zoom)
        self._y = (x * math.sin(angle) + y * math.cos(angle) + down) * zoom
        self._density = np.zeros((height, width))

    def oval(self, x: float, y: float, width: float, height: float, density: float) -> None:
        width, height = self._rng.uniform(0.93, 1.07, 2) * (width, height)
        self._add(np.hypot((self._x - x) / width, (self._y - y) / height), density)

    def rod(
        self, start: tuple[float, float], end: tuple[float, float], radius: float, density: float
    ) -> None:
        dx, dy = np.subtract(end, start) + self._rng.normal(0, 0.012, 2)
        x, y = self._x - start[0], self._y - start[1]
        along = ((x * dx + y * dy) / (dx**2 + dy**2)).clip(0, 1)
        self._add(np.hypot(x - along * dx, y - along * dy) / radius, density)

    def spine(self, x: float, top: float, bottom: float, count: int, width: float, bend: float = 0) -> None:
        for y in np.linspace(top, bottom, count):
            self.oval(x + bend * y**2, y, width, 0.45 * (bottom - top) / count, 0.25)

    def develop(self) -> np.ndarray:
        exposed = self._density.clip(0, 1) ** self._rng.uniform(0.75, 1.3) * self._rng.uniform(0.8, 1.0)
        grain = self._rng.normal(0.04, 0.02, exposed.shape)
        return ((exposed + grain).clip(0, 1) * 255).round().astype(np.uint8)

    def _add(self, distance: np.ndarray, density: float) -> None:
        self._density += density * 0.5 * (1 - np.tanh(9 * (distance - 1)))


def _chest_frontal(film: Film) -> None:
    film.oval(0, 0.15, 0.92, 1.15, 0.6)
    film.spine(0, -0.9, 0.9, 11, 0.08)
    for side in (-1, 1):
        film.oval(side * 0.42, -0.08, 0.3, 0.66, -0.45)
        for y in np.linspace(-0.65, 0.35, 6):
            film.rod((side * 0.1, y), (side * 0.72, y + 0.16), 0.03, 0.16)
    film.oval(0.17, 0.3, 0.28, 0.25, 0.3)


def _chest_lateral(film: Film) -> None:
    film.oval(0, 0.15, 0.78, 1.15, 0.6)
    film.oval(0, -0.1, 0.55, 0.62, -0.4)
    film.oval(-0.25, 0.28, 0.28, 0.26, 0.25)
    film.spine(0.5, -0.85, 0.9, 11, 0.1, bend=-0.25)
    for y in np.linspace(-0.65, 0.2, 5):
        film.rod((0.5, y), (-0.5, y + 0.35), 0.03, 0.13)


def _abdomen(film: Film) -> None:
    film.rod((0, -1), (0, 1), 0.88, 0.4)
    film.spine(0, -0.9, 0.6, 7, 0.13)
    for side in (-1, 1):
        film.oval(side * 0.42, -0.3, 0.15, 0.26, 0.2)
        film.oval(side * 0.5, 0.85, 0.32, 0.22, 0.25)
    film.oval(0, 0.85, 0.18, 0.13, 0.35)


def _pelvis(film: Film) -> None:
    film.oval(0, 0, 1.0, 1.3, 0.3)
    film.spine(0, -0.95, -0.3, 4, 0.11)
    for side in (-1, 1):
        film.oval(side * 0.45, -0.35, 0.33, 0.42, 0.3)
        film.oval(side * 0.52, 0.3, 0.12, 0.15, 0.35)
        film.rod((side * 0.68, 0.42), (side * 0.66, 1.1), 0.1, 0.4)
        film.rod((side * 0.42, 0.25), (side * 0.06, 0.55), 0.06, 0.3)
    film.oval(0, 0.08, 0.27, 0.28, -0.2)


def _skull_frontal(film: Film) -> None:
    film.oval(0, -0.2, 0.75, 0.72, 0.8)
    film.oval(0, -0.22, 0.66, 0.63, -0.3)
    film.oval(0, 0.55, 0.42, 0.36, 0.45)
    film.oval(0, 0.3, 0.08, 0.16, -0.35)
    for side in (-1, 1):
        film.oval(side * 0.28, 0.02, 0.16, 0.13, -0.3)


def _skull_lateral(film: Film) -> None:
    film.oval(0.05, -0.25, 0.85, 0.66, 0.8)
    film.oval(0.05, -0.28, 0.77, 0.57, -0.35)
    film.rod((-0.05, 0.35), (-0.62, 0.7), 0.1, 0.5)
    film.oval(-0.55, 0.3, 0.22, 0.2, 0.3)
    film.spine(0.25, 0.45, 1.0, 4, 0.12)


def _hand(film: Film) -> None:
    film.oval(0, 0.4, 0.55, 0.4, 0.25)
    for x, y in ((0.85, 0.05), (0.38, -0.75), (0.02, -0.88), (-0.32, -0.76), (-0.65, -0.48)):
        joints = [
            (0.2 * x + 0.8 * x * part, 0.6 + (y - 0.6) * part) for part in (0, 0.45, 0.52, 0.76, 0.82, 1)
        ]
        film.rod(joints[0], joints[-1], 0.13, 0.15)
        for start, end in zip(joints[::2], joints[1::2], strict=True):
            film.rod(start, end, 0.05, 0.45)
    for x in (-0.15, 0.15):
        film.rod((x, 0.8), (x, 1.2), 0.11, 0.6)


def _knee_frontal(film: Film) -> None:
    film.rod((0, -1), (0, 1), 0.8, 0.22)
    for end in (-1, 1):
        film.rod((0, end * 0.35), (0, end * 1.2), 0.27, 0.42)
        film.oval(0, end * 0.17, 0.55, 0.14, 0.42)
    film.rod((0.48, 0.42), (0.44, 1.2), 0.08, 0.35)


def _knee_lateral(film: Film) -> None:
    for end in (-1, 1):
        film.rod((-0.15, 0), (0.55, end * 1.1), 0.6, 0.15)
        film.rod((-0.1, end * 0.28), (0.5, end * 1.1), 0.2, 0.45)
    film.oval(-0.12, -0.13, 0.36, 0.2, 0.3)
    film.oval(-0.62, -0.25, 0.1, 0.16, 0.55)


def _breast(film: Film) -> None:
    film.oval(-1, 0, 1.55, 0.82, 0.35)
    film.oval(0.55, 0, 0.09, 0.06, 0.3)
    for y in np.linspace(-0.5, 0.5, 7):
        film.rod((-0.7, y), (0.35, 0.15 * y), 0.05, 0.14)


# code: (drawing, usual width over height, mirrored)
_VIEWS: dict[str, tuple[Callable[[Film], None], float, bool]] = {
    "1123-110-500-000": (_chest_frontal, 1.1, False),
    "1123-211-500-000": (_chest_lateral, 0.8, False),
    "1121-127-700-500": (_abdomen, 0.8, False),
    "1121-120-800-700": (_pelvis, 1.3, False),
    "1121-120-200-700": (_skull_frontal, 0.85, False),
    "1121-220-230-700": (_skull_lateral, 1.15, False),
    "1121-110-414-700": (_hand, 0.7, False),
    "1121-110-415-700": (_hand, 0.7, True),
    "1121-120-942-700": (_knee_frontal, 0.5, False),
    "1121-230-942-700": (_knee_lateral, 0.7, False),
    "1124-310-620-625": (_breast, 0.7, False),
    "1124-310-610-625": (_breast, 0.7, True),
}


def draw_bones(folder: str | Path, patients: int = 100, seed: int = 0) -> Path:
    """Draw synthetic long bones into a new folder, and return the path of their table.

    Each patient has two studies of two views. The table's columns are ``image``, ``patient``, ``study``,
    ``fracture`` (0 or 1; only one view may show it), ``length`` (in mm) and ``density`` (grade 0 to 3).
    """
    folder, rows = Path(folder), []
    (folder / "images").mkdir(parents=True)
    for study in range(2 * patients):
        rng = np.random.default_rng([seed, study])
        length, grade, is_broken = round(rng.uniform(100, 220), 1), int(rng.integers(4)), rng.random() < 0.35
        for view, radius in enumerate((0.16, 0.12)):
            film, end = Film(128, 128, False, rng, zooms=(1, 1)), length / 300
            film.rod((0, -1.2), (0, 1.2), 0.45, 0.15)
            film.rod((0, -end), (0, end), radius, 0.3 + 0.15 * grade)
            if is_broken and rng.random() < 0.8:
                height, slant = rng.uniform(-0.6, 0.6) * end, rng.uniform(-0.1, 0.1)
                film.rod((-radius, height - slant), (radius, height + slant), 0.03, -rng.uniform(0.1, 0.4))
            name = f"images/synthetic-{study:04}-{view}.png"
            Image.fromarray(film.develop()).save(folder / name)
            rows.append((name, f"p{study // 2}", f"s{study}", int(is_broken), length, grade))
    write_csv(folder / "labels.csv", ("image", "patient", "study", "fracture", "length", "density"), rows)
    return folder / "labels.csv"


def draw_demo(folder: Path, images: int, seed: int) -> None:
    """Write ``labels.csv`` and PNG files into a new folder. Every fourth image of a code is for testing."""
    (folder / "images").mkdir(parents=True)
    rows = []
    for number in range(images):
        rng = np.random.default_rng([seed, number])
        copy, view = divmod(number, len(_VIEWS))
        code, (draw, aspect, mirrored) = list(_VIEWS.items())[view]
        aspect *= rng.uniform(0.88, 1.12)
        side = rng.integers(112, 177)
        film = Film(round(side * min(1, 1 / aspect)), round(side * min(1, aspect)), mirrored, rng)
        draw(film)
        name = f"images/synthetic-{number:04}.png"
        Image.fromarray(film.develop()).save(folder / name)
        rows.append((name, code, "test" if copy % 4 == 1 else "train"))
    write_csv(folder / "labels.csv", ("image", "irma_code", "split"), rows)

"""The page on which a user labels the images that ``suggest`` chose, and the commands that come next."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import count
from pathlib import Path

from irmanet.archive.curation.worklist import Worklist
from irmanet.core.fingerprints import fingerprint
from irmanet.core.pages import image_uri, write_page
from irmanet.core.terminal import as_typed

_DEFAULT_ROOT = "outputs"


@dataclass(frozen=True)
class NextSteps:
    """What follows a round of ``suggest``, whose arguments these are.

    Attributes:
        chosen: The number of images in this round.
        unlisted: The number of readable images that were not in the table before it.
    """

    archive: Path
    out: Path
    count: int
    seed: int
    output_root: Path
    chosen: int
    unlisted: int

    @property
    def table(self) -> Path:
        """The labelled table. It has a name of its own, so that no command reads the empty one by mistake."""
        return self.out.with_stem(f"{self.out.stem}-labelled") if self.chosen else self.out

    @property
    def next_round(self) -> str | None:
        """The command that suggests more images, if any are left."""
        if self.chosen == self.unlisted:
            return None
        words = ["irmanet suggest", as_typed(self.archive), "--labels", as_typed(self.table)]
        words += [f"--count {self.count}", *([f"--seed {self.seed}"] if self.seed else [])]
        return " ".join([*words, "--out", as_typed(self._next_out()), *self._root("--output-root ")])

    @property
    def training(self) -> str:
        """The command that trains on all labels. They are too few to hold any out for a test."""
        data = f"data=table data.file={as_typed(self.table)} scheme=label"
        return " ".join(["irmanet train experiment=best", data, "split.test=0", *self._root("output_root=")])

    def _root(self, option: str) -> list[str]:
        root = as_typed(self.output_root)
        return [] if root == _DEFAULT_ROOT else [option + root]

    def _next_out(self) -> Path:
        """Count on from this round's name to a free one, such as ``round2.csv`` after ``round1.csv``."""
        numbered = re.fullmatch(r"(.*?)(\d+)", self.out.stem)
        start, number = numbered.groups() if numbered else (f"{self.out.stem}-", "1")
        names = (self.out.with_stem(f"{start}{later:0{len(number)}}") for later in count(int(number) + 1))
        return next(name for name in names if not (name.exists() or name.with_suffix(".html").exists()))


def write_labelling_page(
    path: Path,
    worklist: Worklist,
    files: Sequence[Path],
    cards: Sequence[tuple[bytes, str, str | None]],
    verdict: str,
    counts: Mapping[str, int],
    steps: NextSteps,
) -> None:
    """Write a page that holds the whole table, with fields for the cells of the new ``files``.

    Args:
        cards: Each new file's JPEG, caption and nearest label so far.
        counts: The number of images with each label so far.
    """
    # The paths are absolute, since a browser saves the table to a folder of its own choice.
    rows = [list(worklist.headings), *worklist.cells(files)]
    fields = ["label", *filter(None, [worklist.patient_heading])]
    write_page(
        path,
        "suggest.html",
        script=("enlarge.js", "suggest.js"),
        table={"name": steps.table.name, "key": fingerprint(rows), "rows": rows},
        fields={heading: worklist.headings.index(heading) for heading in fields},
        cards=list(enumerate(cards, start=len(rows) - len(files))),
        verdict=verdict,
        counts=counts,
        steps=steps,
        folder=steps.out.parent.resolve(),
        working_folder=Path.cwd(),
        picture=lambda jpeg: image_uri(jpeg, "jpeg"),
    )

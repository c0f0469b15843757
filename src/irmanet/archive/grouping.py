"""``predict --group``: one prediction for each folder or DICOM study of an archive."""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import replace
from pathlib import Path

from irmanet.archive.reading import Result
from irmanet.core.terminal import log
from irmanet.data.groups import Grouping, group_of
from irmanet.data.readers.images import UnreadableImageError
from irmanet.errors import first_few
from irmanet.models.annotator import Annotator
from irmanet.models.annotator.pooling import Pool


def by_group(results: Iterable[Result], annotator: Annotator, grouping: Grouping) -> Iterator[Result]:
    """Yield each unreadable file as it comes, and then each group. A file without a study stands alone."""
    pools: dict[str, Pool] = defaultdict(lambda: Pool.empty(len(annotator.classes)))
    alone = []
    for result in results:
        if isinstance(result, UnreadableImageError):
            yield result
            continue
        path = result[0].image
        if (name := group_of(path, grouping)) is None:
            alone.append(name := str(path))
        pools[name].add(result[1])
    if alone:
        log(f"{len(alone)} files have no StudyInstanceUID, so each is a group: {first_few(alone, limit=3)}.")
    for name, pool in pools.items():
        outputs = pool.outputs(annotator.scheme, annotator.classes, annotator.positive)
        (found,) = annotator.predictions([Path(name)], outputs)
        yield replace(found, images=pool.images), outputs

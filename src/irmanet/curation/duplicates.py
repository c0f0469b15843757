"""Images that are in an archive more than once."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from functools import reduce

from irmanet.curation.findings import Finding
from irmanet.curation.originals import Version, better, differences
from irmanet.data.copies import Link, copy_groups


def with_duplicates(
    findings: Sequence[Finding],
    links: Sequence[Link],
    version: Callable[[int], Version],
    labels: Sequence[str | None],
) -> Iterator[Finding]:
    """The findings, and one more for each copy. Removing every file that is listed leaves each original.

    So what was found about an original is said in the notes of its copies, and not in a row of its own.

    Args:
        version: Describes the file at a position.
    """
    about = defaultdict(list)
    for finding in findings:
        about[finding.record.id].append(finding)
    agreement = {at: link.agreement for link in sorted(links, key=lambda x: x.agreement) for at in link[:2]}
    for group in copy_groups(links):
        versions = {at: version(at) for at in group}
        original = reduce(better, versions.values())
        kept = next(at for at in group if versions[at] is original)
        doubts = [_doubt(finding) for finding in about.pop(original.record.id, ())]
        for at in (at for at in group if at != kept):
            copy, altered = versions[at].record, differences(versions[at], original)
            notes = [", ".join(altered)]
            if altered == ["mirrored"]:
                notes.append("either file may be the original, so check the side")
            if copy.side != original.record.side:
                notes.append(f"crosses the split: {copy.side} and {original.record.side}")
            if len({labels[at], labels[kept]} - {None}) > 1:
                notes.append(f"labels disagree: {labels[at]} and {labels[kept]}")
            note = "; ".join(filter(None, (*notes, *doubts)))
            yield Finding(
                copy, "duplicate", agreement[at], original.record.id, note, [("original", original.record)]
            )
    for remaining in about.values():
        yield from remaining


def _doubt(finding: Finding) -> str:
    if finding.kind == "label":
        return f"the kept file's likelier label is {finding.other or 'none'}"
    return f"the kept file may be {'an outlier' if finding.kind == 'outlier' else finding.kind}"

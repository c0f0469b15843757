import pytest

from irmanet.core.fingerprints import fingerprint
from irmanet.data.copies import copy_groups, find_copies
from irmanet.data.dataset import read_dataset
from irmanet.data.image_store import identify
from irmanet.data.sources import IrmaSource
from irmanet.data.splits import SplitSettings


@pytest.mark.slow
def test_the_irma_sample_keeps_its_pixels_and_folds_but_for_a_test_images_copy(real_data):
    source = IrmaSource(name="irma", root=real_data / "irma-sample")
    whole = read_dataset(source, source.listed(), identify)
    assert (len(whole.records), whole.content) == (800, "ef4d52e8357a8be91c8413fc8c281685")
    # Each pair is one exposure in two windows.
    groups = copy_groups(find_copies([record.signature for record in whole.records]))
    assert [" ".join(whole.records[at].id for at in group) for group in groups] == [
        *("10782 10783", "12060 12255", "12736 12739", "741540 741542", "741783 741784", "741911 741913")
    ]
    sound = whole.without_leaks()
    assert [(item.record.id, item.reason) for item in sound.left_out] == [
        ("12739", "in train, but the same picture as 12736 in test")
    ]
    settings = SplitSettings(validation=0.1, test=0.2, folds=10, refit=True, seed=0)
    before = whole.splits(settings)
    assert fingerprint([split.val.tolist() for split in before]) == "4519559ebd9315cebb2514bcd4c9925e"
    for old, new in zip(before, sound.splits(settings), strict=True):
        splits = dict(zip((record.id for record in whole.records), old.names(800), strict=True))
        assert new.names(799) == [splits[record.id] for record in sound.records]

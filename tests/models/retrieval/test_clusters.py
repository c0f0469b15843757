import sys

import pytest
import torch

from irmanet.core.tensor_files import read_tensors, write_tensors
from irmanet.errors import IrmanetError
from irmanet.models.retrieval import NO_CLASS, Entry, Index, Ranking

CLASSES = 12


@pytest.fixture(autouse=True)
def _small_indexes_get_clusters(monkeypatch):
    monkeypatch.setattr("irmanet.models.retrieval.clusters.LEAST_ENTRIES", 3000)


def saved(folder, ranking, count=4000, related=True, spread=0.5):
    """An index of synthetic clusters, and queries whose likely class is mostly not their cluster's."""
    torch.manual_seed(0)
    centres = torch.randn(60, 24)
    homes = torch.randint(len(centres), (count + 30,))
    embeddings = centres[homes] + spread * torch.randn(len(homes), 24)
    classes = (homes % (CLASSES + 1) if related else torch.randint(CLASSES + 1, homes.shape)) + NO_CLASS
    entries = [Entry(str(at), f"/{at}", None, None, None) for at in range(count)]
    Index(entries, embeddings[:count], classes[:count], ranking, "model").save(folder)
    return Index.load(folder), embeddings[count:], (4 * torch.randn(30, CLASSES)).softmax(1)


@pytest.mark.parametrize("related", [True, False])
@pytest.mark.parametrize(
    "ranking",
    [
        Ranking(top_classes=None, weighted=False, distance="euclidean"),
        Ranking(top_classes=None, weighted=True, distance="cosine"),
        Ranking(top_classes=2, weighted=True, distance="cosine"),
    ],
)
def test_clusters_find_nearly_all_true_matches_with_their_true_distances(tmp_path, ranking, related):
    index, queries, probabilities = saved(tmp_path, ranking, related=related)
    found, true = (index.search(queries, probabilities, 10, exact) for exact in (False, True))
    assert (found.positions[:, :, None] == true.positions[:, None]).sum() >= 0.95 * true.positions.numel()
    same = found.positions == true.positions
    torch.testing.assert_close(found.distances[same], true.distances[same])
    assert read_tensors(tmp_path / "index.safetensors")[0]["cluster_reach"] < len(index.entries) / 10


def test_embeddings_without_clusters_cost_time_and_not_matches(tmp_path):
    ranking = Ranking(top_classes=None, weighted=False, distance="cosine")
    index, queries, probabilities = saved(tmp_path, ranking, spread=50)
    found, true = (index.search(queries, probabilities, 10, exact).positions for exact in (False, True))
    assert (found[:, :, None] == true[:, None]).sum() >= 0.95 * true.numel()


@pytest.mark.parametrize("top", [500, 5000])
def test_more_matches_than_the_likely_classes_hold_are_all_found(tmp_path, top):
    index, queries, probabilities = saved(tmp_path, Ranking(top_classes=1, weighted=True, distance="cosine"))
    found, true = (index.search(queries[:3], probabilities[:3], top, exact) for exact in (False, True))
    assert found.positions.sort().values.equal(true.positions.sort().values)


def test_a_small_index_has_no_clusters(tmp_path):
    assert not saved(tmp_path, Ranking(top_classes=1, weighted=True, distance="cosine"), 2999)[0].clusters


@pytest.mark.parametrize("kept", [0, 5, 2000, 5000, -1])
def test_an_index_that_is_cut_short_is_called_damaged(tmp_path, kept):
    saved(tmp_path, Ranking(top_classes=1, weighted=True, distance="cosine"), 100)
    (file := tmp_path / "index.safetensors").write_bytes(file.read_bytes()[:kept])
    with pytest.raises(IrmanetError, match="is damaged"):
        Index.load(tmp_path)


def with_copies(folder, copies, noise):
    """An index of synthetic embeddings, each there several times, and queries that are no copies."""
    torch.manual_seed(0)
    count, ranking = 6000, Ranking(top_classes=None, weighted=False, distance="cosine")
    originals = torch.randn(8, 32)[torch.randint(8, (count // copies + 200,))]
    originals += torch.randn(originals.shape)
    embeddings = originals[200:].repeat_interleave(copies, 0) + noise * torch.randn(count, 32)
    entries = [Entry(str(at), f"/{at}", None, None, None) for at in range(count)]
    Index(entries, embeddings, torch.zeros(count).long(), ranking, "model").save(folder)
    return originals[:200]


def recall(folder, queries):
    index, probabilities = Index.load(folder), torch.ones(len(queries), 1)
    found, true = (index.search(queries, probabilities, 10, exact).distances for exact in (False, True))
    return (found <= true[:, -1:] + 1e-5).float().mean()  # By distance, since exact copies tie.


@pytest.mark.parametrize(("copies", "noise"), [(12, 0), (12, 0.05), (12, 0.4), (60, 0.1)])
def test_copies_of_each_image_cost_no_matches(tmp_path, copies, noise):
    assert recall(tmp_path, with_copies(tmp_path, copies, noise)) >= 0.95
    assert read_tensors(tmp_path / "index.safetensors")[0]["cluster_reach"] < 2000


def test_macos_searches_any_index_exactly_and_without_faiss(tmp_path, monkeypatch):
    ranking = Ranking(top_classes=2, weighted=True, distance="cosine")
    of_linux, queries, probabilities = saved(tmp_path / "linux", ranking)
    with monkeypatch.context() as mac:
        mac.setattr(sys, "platform", "darwin")
        mac.setitem(sys.modules, "faiss", None)
        indexes = [Index.load(tmp_path / "linux"), saved(tmp_path / "mac", ranking)[0]]
        found = [index.search(queries, probabilities, 5) for index in indexes]
    found.append(Index.load(tmp_path / "mac").search(queries, probabilities, 5))
    exact = of_linux.search(queries, probabilities, 5, exact=True)
    assert of_linux.clusters
    assert all(torch.equal(matches.positions, exact.positions) for matches in found)


def test_the_reach_of_a_released_index_is_not_trusted(tmp_path):
    queries = with_copies(tmp_path, 12, 0.05)
    tensors, notes = read_tensors(file := tmp_path / "index.safetensors")
    write_tensors(file, tensors | {"cluster_reach": torch.tensor([1])}, notes | {"format": 3})
    assert recall(tmp_path, queries) == 1

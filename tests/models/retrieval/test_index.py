import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from irmanet.core.tensor_files import read_tensors
from irmanet.errors import IrmanetError
from irmanet.models.retrieval import NO_CLASS, Entry, Index, Ranking

PLAIN = Ranking(top_classes=None, weighted=False, distance="euclidean")


def index_of(embeddings, classes=None, ranking=PLAIN):
    entries = [Entry(str(at), f"/{at}", "a", None, None) for at in range(len(embeddings))]
    classes = torch.zeros(len(embeddings), dtype=torch.long) if classes is None else classes
    return Index(entries, embeddings, classes, ranking, "model")


def plain_ranking(index, query, probabilities):
    ranking, scores = index.ranking, []
    likely = probabilities.argsort(descending=True)[: ranking.top_classes].tolist()
    for embedding, number in zip(index.embeddings, index.classes.tolist(), strict=True):
        a, b = (
            v / v.norm() if ranking.distance == "cosine" else v for v in (embedding.double(), query.double())
        )
        weight = 1 + probabilities[number] if ranking.weighted and number != NO_CLASS else 1
        scores.append((bool(ranking.top_classes) and number not in likely, float((a - b).norm() / weight)))
    return sorted(range(len(scores)), key=scores.__getitem__)


@given(
    st.builds(Ranking, top_classes=st.none() | st.integers(1, 9), weighted=st.booleans()),
    st.integers(1, 90),
    st.none() | st.integers(1, 100),
)
def test_search_equals_the_papers_algorithm_written_plainly(ranking, size, top):
    torch.manual_seed(size)
    index = index_of(torch.randn(size, 5), torch.randint(NO_CLASS, 7, (size,)), ranking)
    queries, probabilities = torch.randn(3, 5), torch.randn(3, 7).softmax(1)
    found = index.search(queries, probabilities, top).positions.tolist()
    assert found == [plain_ranking(index, *pair)[:top] for pair in zip(queries, probabilities, strict=True)]


@given(st.integers(0, 1000), st.integers(1, 12))
def test_skipping_unlikely_classes_changes_no_match(seed, top):
    torch.manual_seed(seed)
    ranking = Ranking(top_classes=2, weighted=True, distance="cosine")
    index = index_of(torch.randn(150, 5), torch.randint(NO_CLASS, 30, (150,)), ranking)
    query, probabilities = torch.randn(1, 5), torch.randn(1, 30).softmax(1)
    found = index.search(query, probabilities, top).positions[0].tolist()
    assert found == plain_ranking(index, query[0], probabilities[0])[:top]


def test_near_copies_far_from_the_origin_are_told_apart():
    embeddings = 1000 + torch.arange(10.0)[:, None].expand(10, 64) / 128
    matches = index_of(embeddings).search(embeddings[7:8], torch.ones(1, 1), top=1)
    assert (matches.positions.item(), matches.distances.item()) == (7, 0)


def test_an_index_survives_saving(tmp_path):
    saved = index_of(torch.randn(4, 2), torch.tensor([0, NO_CLASS, 2, 1]))
    saved.save(tmp_path)
    index = Index.load(tmp_path, "model")
    assert (list(index.entries), index.entries[-1], index.entries[1:3]) == (
        saved.entries,
        saved.entries[-1],
        saved.entries[1:3],
    )
    assert index.embeddings.equal(saved.embeddings)
    assert index.classes.equal(saved.classes)
    assert read_tensors(tmp_path / "index.safetensors")[0]["vectors"].equal(saved.embeddings)
    with pytest.raises(IrmanetError, match="another model"):
        Index.load(tmp_path, "other")

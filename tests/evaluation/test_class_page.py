from collections import Counter

from hypothesis import given
from hypothesis import strategies as st

from irmanet.evaluation.class_page import MOST_TABLE_ROWS, ClassPage
from irmanet.evaluation.plots import MOST_CLASSES
from irmanet.evaluation.reporting import EvaluationReport
from irmanet.irma import Scheme, Terms
from irmanet.runs.layout import uploads
from tests.runs.comparison.synthetic import PATIENT, answers, codes, scores_of

IRMA, COLUMN = Scheme(name="irma"), Scheme(name="column", column="part")


@given(st.lists(st.tuples(*[st.sampled_from(codes(30))] * 2), min_size=1, max_size=60))
def test_the_page_accounts_for_every_image(tmp_path_factory, pairs):
    page = ClassPage(scores_of(pairs, tmp_path_factory.getbasetemp()), IRMA, Terms())
    cells = {(row.label, page.matrix[at].label): n for row in page.matrix for at, n in row.counts.items()}
    assert cells == Counter(pairs)
    assert sum(n for row in page.region_matrix or page.matrix for n in row.counts.values()) == len(pairs)
    mistakes = sorted((n for (truth, said), n in cells.items() if truth != said), reverse=True)
    assert [confusion.images for confusion in page.confusions] == mistakes[:10]
    for confusion in page.confusions:
        shown = {(image.truth, image.prediction) for image in confusion.examples}
        assert shown == {(confusion.truth.label, confusion.prediction)}


def test_a_server_gets_pictures_and_names_only_as_allowed(tmp_path):
    run = tmp_path / "run"
    EvaluationReport(scores_of(answers(codes(8)), tmp_path), IRMA, Terms()).write(run)

    def sent(names, pictures):
        paths = [path for name in uploads(names, pictures) if (path := run / name).exists()]
        pages = [page for path in paths for page in (path, *path.rglob("*")) if page.suffix == ".html"]
        assert run / "classes.html" in pages
        text = "".join(page.read_text("utf-8") for page in pages)
        return PATIENT in text, "data:image" in text

    assert sent(names=False, pictures=False) == (False, False)
    assert sent(names=True, pictures=False) == (False, False)
    assert sent(names=False, pictures=True) == (False, True)
    assert sent(names=True, pictures=True) == (True, True)


def test_the_page_stays_small_with_thousands_of_classes(tmp_path, pictures):
    labels = [f"class {n}" for n in range(5000)]
    pairs = [*zip(labels, labels, strict=True), *answers(labels[: 2 * MOST_CLASSES])]
    page = ClassPage(scores_of(pairs, tmp_path, COLUMN), COLUMN, Terms())
    page.write(tmp_path / "page.html", pictures=True)
    text = (tmp_path / "page.html").read_text("utf-8")
    assert (len(page.table), len(page.matrix)) == (MOST_TABLE_ROWS, MOST_CLASSES)
    assert ("classes.csv has all 5000" in text, "commonest of 5000" in text) == (True, True)
    assert len(text) < 600_000


def test_an_answer_with_wildcards_counts_as_its_class(tmp_path):
    pairs = [("1121-120-400-700", "1121-120-4**-700"), ("1121-120-421-700", "1121-120-4**-700")]
    [confusion] = ClassPage(scores_of(pairs, tmp_path), IRMA, Terms()).confusions
    assert (confusion.truth.label, confusion.prediction) == ("1121-120-421-700", "1121-120-400-700")
    assert [axis for axis, *_ in confusion.differences] == ["anatomy"]

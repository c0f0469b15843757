from functools import cache
from itertools import product

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from irmanet.data.irma_files import read_irma
from irmanet.evaluation.metrics import agrees
from irmanet.irma import AXES, Scheme, Terms, axis_error, irma_error, parse_code
from irmanet.irma.code import mirrored, read_code_table
from irmanet.irma.error import Decoder
from irmanet.irma.schemes import lineages

IRMA = Scheme(name="irma")
PATHS = (
    ("1121", "1123", "1124", "2000"),
    ("110", "120", "127", "200", "211"),
    ("414", "415", "400", "500", "942"),
    ("000", "700", "625"),
)
codes = st.tuples(*map(st.sampled_from, PATHS)).map("-".join)
beliefs = st.dictionaries(codes, st.integers(1, 20), min_size=1, max_size=5)


def decode(belief, rule, scheme=IRMA):
    probabilities = np.array([list(belief.values())]) / sum(belief.values())
    (label,), (confidence,) = Decoder(scheme, list(belief), rule)(probabilities)
    return label, confidence


def expected(belief, error):
    return sum(weight * error(code) for code, weight in belief.items()) / sum(belief.values())


@cache
def every_answer(at, wildcards):
    """Any string of the characters in use at each position, and of one that no class has."""
    alphabets = [{*column, "z", *("*" if wildcards else "")} for column in zip(*PATHS[at], strict=True)]
    return ["".join(characters) for characters in product(*alphabets)]


@given(beliefs, st.sampled_from(["least_error", "wildcards"]))
def test_no_string_at_all_has_a_lower_expected_error_on_any_axis(belief, rule):
    label, confidence = decode(belief, rule)
    for at, axis in enumerate(AXES):
        errors = {
            answer: expected(belief, lambda code: axis_error(axis, code.split("-")[at], answer))  # noqa: B023
            for answer in every_answer(at, rule == "wildcards")
        }
        assert errors[label.split("-")[at]] == pytest.approx(min(errors.values()), abs=1e-9)
    assert confidence == pytest.approx(expected(belief, lambda code: agrees(code, label)))


@given(beliefs)
def test_least_error_equals_a_search_of_all_whole_codes(belief):
    def error_of(answer):
        return expected(belief, lambda code: irma_error(code, answer))

    label, _ = decode(belief, "least_error")
    assert error_of(parse_code(label)) == pytest.approx(min(error_of("-".join(c)) for c in product(*PATHS)))


def test_the_three_rules_on_two_hands_and_a_knee():
    belief = {"414": 3, "415": 3, "942": 4}
    answers = [decode(belief, rule, Scheme(name="anatomical")) for rule in ("most_likely", "least_error")]
    assert answers == [("942", 0.4), ("414", 0.3)]
    assert decode({"414": 1, "415": 1, "413": 1}, "wildcards", Scheme(name="anatomical")) == ("41*", 1)
    assert decode({"1121-110-400-700": 1}, "wildcards") == ("1121-110-400-700", 1)
    assert decode({"hand": 1, "knee": 3}, "wildcards", Scheme(name="column")) == ("knee", 0.75)


@pytest.mark.parametrize(
    ("code", "twin"),
    [
        ("1121-4a0-414-700", "1121-490-415-700"),
        ("1124-310-610-625", "1124-310-620-625"),
        ("1121-218-310-700", "1121-228-310-700"),
        ("1121-120-200-700", "1121-120-200-700"),
        ("1123-110-500-000", None),
        ("1121-129-750-400", None),
    ],
)
def test_a_mirror_swaps_left_and_right_but_never_moves_a_heart(code, twin):
    assert mirrored(code) == twin


def test_every_official_codes_mirror_image_is_its_terms_with_the_sides_swapped(real_data):
    table = real_data / "irma-2009" / "code-2008-04-14.txt"
    terms, anatomy = Terms(table), read_code_table(table)["anatomy"]
    labels = {record.code for record in read_irma(real_data / "irma-sample")}
    for code in {*labels, *(f"1121-120-{node.ljust(3, '0')}-700" for node in anatomy)}:
        if twin := mirrored(code):
            words = terms.describe(code).replace("left", "#").replace("right", "left").replace("#", "right")
            sides = [[side in text for side in ("left", "right")] for text in (words, terms.describe(twin))]
            assert (mirrored(twin), sides[0]) == (code, sides[1])


def test_classes_share_a_node_down_to_where_their_paths_part():
    nodes = lineages(Scheme(name="anatomical"), ["414", "415", "442", "914"])
    assert (nodes == nodes[:, :1]).sum(0).tolist() == [3, 2, 1, 0]
    assert lineages(Scheme(name="column"), ["a", "b"]).shape == (0, 2)

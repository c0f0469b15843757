import pytest
from hypothesis import given
from hypothesis import strategies as st

from irmanet.errors import IrmanetError
from irmanet.launch.hydra.internals import parse_overrides
from irmanet.launch.hydra.search_space import Dimension


def dimension(values):
    return Dimension.of(*parse_overrides([f"key={values}"]))


@pytest.mark.parametrize(
    ("typed", "values"),
    [
        ("int(interval(2,4))", ["2", "3", "4"]),
        ("range(0,0.4,0.1)", ["0.0", "0.1", "0.2", "0.3"]),
        ("1e-3,null,'a b'", ["0.001", "null", "a b"]),
        ("[1,2],[3]", ["[1, 2]", "[3]"]),
    ],
)
def test_a_finite_dimension_lists_its_values(typed, values):
    tuned = dimension(typed)
    assert tuned.values() == values
    assert Dimension(**tuned.model_dump(mode="json")).values() == values


@given(st.integers(-9, 9), st.integers(1, 20), st.sampled_from([-3, -1, 1, 2, 7]))
def test_a_range_holds_what_it_holds_in_a_grid(start, length, step):
    stop = start + length * (1 if step > 0 else -1)
    expected = sorted(range(start, stop, step))
    assert dimension(f"range({start},{stop},{step})").values() == list(map(str, expected))


@given(st.floats(1e-6, 10), st.floats(1e-6, 10), st.floats(0, 1))
def test_a_rounded_value_stays_in_its_interval_and_near_the_drawn_one(low, width, share):
    tuned = dimension(f"interval({low},{low + width})")
    drawn = low + share * width
    assert tuned.low <= float(tuned.text(drawn)) <= tuned.high
    assert abs(float(tuned.text(drawn)) - drawn) <= width / 50


@pytest.mark.parametrize(
    ("typed", "message"),
    [
        ("interval(2,1)", "to a larger one"),
        ("tag(log,interval(0,1))", "must begin above 0"),
        ("tag(lg,interval(1,2))", "the only tag is log"),
        ("range(3,3)", "holds no value"),
    ],
)
def test_a_dimension_without_sense_is_refused(typed, message):
    with pytest.raises(IrmanetError, match=message):
        dimension(typed)

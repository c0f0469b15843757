import json
import sys
from collections import UserDict

import pytest
from hypothesis import given
from hypothesis import strategies as st
from omegaconf import OmegaConf

from irmanet.core.plugins import instantiate
from irmanet.errors import IrmanetError


class Part:
    def __init__(self, size, inner=None, rate=1):
        self.size, self.inner, self.rate = size, inner, rate


class Helper:
    def __init__(self):
        raise ValueError("out of order")


PART, HELPER = f"{__name__}.Part", f"{__name__}.Helper"


def test_a_part_is_built_with_its_arguments_before_the_callers_defaults():
    spec = {"_target_": PART, "rate": 3, "inner": [{"_target_": PART, "size": 2}]}
    given_first = UserDict()
    part = instantiate.build(spec, Part, "slot", given_first, defaults={"rate": 5})
    assert (part.size is given_first, part.inner[0].size, part.rate) == (True, 2, 3)
    assert instantiate.build({"_target_": PART, "size": 1}, Part, "slot", defaults={"rate": 5}).rate == 5


@pytest.mark.parametrize(
    ("spec", "message"),
    [
        ({"size": 1}, "slot names no class"),
        ({"_target_": "os.mkdir", "path": "ran"}, "os.mkdir is no class"),
        ({"_target_": "io.FileIO", "file": "ran", "mode": "w"}, "no subclass of .*Part"),
        (
            {"_target_": PART, "size": [{"_target_": "os.mkdir", "path": "ran"}]},
            "slot.size.0: os.mkdir is no",
        ),
        ({"_target_": PART, "size": {"_target_": "io.FileIO", "_args_": ["ran", "w"]}}, "no subclass"),
        ({"_target_": PART, "size": "${oc.create:{}}"}, "Hydra would interpolate"),
        ({"_target_": PART + "t"}, f"Did you mean {PART}"),
        ({"_target_": "nowhere.Part"}, "No module named 'nowhere'"),
        ({"_target_": PART, "sise": 1}, "unexpected keyword argument 'sise'. It takes size, inner, rate"),
        ({"_target_": PART}, "missing a required argument: 'size'"),
        ({"_target_": PART, "size": {"_target_": HELPER}}, r"not be built \(ValueError: out of order"),
    ],
)
def test_a_wrong_target_gets_one_message_and_nothing_is_called(tmp_path, monkeypatch, spec, message):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(IrmanetError, match=message):
        instantiate.build(spec, Part, "slot")
    assert not list(tmp_path.iterdir())


def test_a_users_module_is_found_but_hides_no_installed_one(tmp_path, monkeypatch):
    (tmp_path / "only_here.py").write_text("class Mine: ...")
    (tmp_path / "colorsys.py").write_text("class Mine: ...")
    monkeypatch.delitem(sys.modules, "colorsys", raising=False)
    before = list(sys.path)
    with instantiate.importing_from([tmp_path]):
        assert instantiate.check({"_target_": "only_here.Mine"}, object, "slot").__name__ == "Mine"
        with pytest.raises(IrmanetError, match="cannot be imported"):
            instantiate.check({"_target_": "colorsys.Mine"}, object, "slot")
    assert sys.path == before


@given(st.text("${}\\a:"))
def test_literal_text_comes_back_from_omegaconf_unchanged(text):
    assert json.dumps(OmegaConf.create(instantiate.literal({"key": text})).key) == json.dumps(text)

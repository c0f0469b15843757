"""``experiment=best`` with a tiny backbone of random weights."""

TINY_RECIPE = (
    *("experiment=best", "model.name=test_resnet", "model.pretrained=false", "model.taps=[2]"),
    *("input.size=48", "model.variants=1"),
)

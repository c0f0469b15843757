"""Whole runs on the emulated card: where the work happens, and that no step waits for the device."""

import numpy as np
import pytest
import torch

from irmanet import Annotator
from irmanet.core.files import read_csv, write_csv
from irmanet.models.inputs.prepare import Layer
from tests.emulated.steps import watching
from tests.harness import METHODS, NETWORK, curves_of, metrics_of

# Ops at the heart of each method, and the stages that it trains with Lightning.
WORK = {
    "network": (("grid_sampler_2d", "convolution", "convolution_backward"), {"head", "finetune"}),
    "autoencoder": (("addmm", "mse_loss_backward"), {"autoencoder", "mlp"}),
    "forest": (("addmm", "argmax"), set()),
    "discriminant": (("convolution",), set()),
    "best": (("convolution",), set()),
}
TINY = NETWORK[:6]
SHORT = (*TINY, "recipe.head.epochs=1", "recipe.head.steps=0", "trainer.max_epochs=1")


def assert_no_step_waits(seen, stages):
    assert seen.stages.keys() == stages
    assert all(len(steps) > 1 and all(step.ops for step in steps) for steps in seen.stages.values())
    assert not seen.syncs_in_steps()


@pytest.mark.parametrize("method", METHODS)
def test_a_method_trains_on_the_card_and_no_step_waits(trained, seen_in_training, method):
    trained(method)
    seen, (ops, stages) = seen_in_training[method], WORK[method]
    for op in ops:  # The CPU may pass one image through a network, to learn its shapes.
        assert seen.whole.ops[op] > 3 * seen.whole.host_ops[op], op
    assert_no_step_waits(seen, stages)


@pytest.mark.parametrize(
    "changes",
    [
        pytest.param(
            (
                *(*TINY, "recipe=slim", "recipe.auxiliary_loss=0", "recipe.lr=1e-3"),
                *("recipe.head.steps=3", "trainer.max_steps=3", "trainer.precision=bf16-mixed"),
            ),
            id="the paper's recipe in bfloat16",
        ),
        pytest.param(
            (*SHORT, "recipe=hierarchical", "recipe.ema=0.9", "trainer.precision=16-mixed"),
            id="mirror images and an average in float16",
        ),
        pytest.param(
            (
                *(*SHORT, "recipe.loss=focal", "recipe.optimiser=sgd", "trainer.gradient_clip_val=1"),
                *("+trainer.accumulate_grad_batches=2", "+trainer.enable_progress_bar=true"),
            ),
            id="clipping and accumulating",
        ),
    ],
)
def test_no_step_of_another_recipe_waits(work, irmanet, changes):
    with watching() as seen:
        irmanet("train", *changes, "hydra.run.dir=run")
    assert_no_step_waits(seen, {"head", "finetune"})
    assert np.isfinite(list(curves_of(work / "run").values())).all()


@pytest.mark.parametrize(
    ("settings", "stages"),
    [(SHORT, {"head", "finetune"}), ([one for one in METHODS["discriminant"] if "decode" not in one], set())],
)
def test_several_labels_are_learnt_and_predicted_on_the_card(work, irmanet, archive, settings, stages):
    rows = [(row["image"], at % 2, ("", 0, 1, 1)[at % 4]) for at, row in enumerate(read_csv(archive))]
    write_csv(archive, ("image", "odd", "sparse"), rows)
    data = "data=table", f"data.file={archive}", "scheme=multilabel", "scheme.columns=[odd,sparse]"
    with watching() as seen:
        irmanet("train", *data, *settings[1:], "hydra.run.dir=run")
    # The checks try the network on the CPU, and the discriminant needs only one batch for each view.
    assert seen.whole.ops["convolution"] > (3 if stages else 2) * seen.whole.host_ops["convolution"]
    assert_no_step_waits(seen, stages)
    assert "test/sample_f1" in metrics_of(work / "run")
    images = [archive.parent / image for image, *_ in rows[:4]]
    on_card, on_cpu = (Annotator.load("run", device).predict(images) for device in ("cuda", "cpu"))
    assert [one.label for one in on_card] == [one.label for one in on_cpu]


def test_images_of_many_sizes_are_denoised_with_hardly_more_kernels_than_one(card):
    def kernels(widths):
        images = [torch.zeros(1, 24, width, dtype=torch.uint8, device="cuda") for width in widths]
        with card.watching() as seen:
            layers = Layer(name="nlmeans", strength=0.05).apply_to_each(images)
        assert [(one.shape, one.dtype) for one in layers] == [(one.shape, one.dtype) for one in images]
        return seen.ops.total()

    assert kernels(range(24, 32)) < 1.2 * kernels([24])

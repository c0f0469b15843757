"""What every method must do, and then what the autoencoder and the papers' settings add."""

import json
import os

import numpy as np
import pytest
import torch
from PIL import Image
from safetensors.torch import load_file

from irmanet import Annotator
from irmanet.core.files import read_csv, write_csv
from irmanet.launch.hydra.composing import compose_launch
from irmanet.training.classifier import Classifier
from irmanet.training.datamodule import RadiographDataModule
from tests.harness import (
    AUTOENCODER,
    BEST,
    DISCRIMINANT,
    FOREST,
    METHODS,
    NETWORK,
    curves_of,
    metrics_of,
    rates_of,
)

ON_ARCHIVE = ("data=table", "data.file=archive/labels.csv")


def without_demo(arguments):
    return [argument for argument in arguments if not argument.startswith("data.")]


def rewrite(table, change):
    rows = [change(row) for row in read_csv(table)]
    write_csv(table, list(rows[0]), [list(row.values()) for row in rows])


def weights_of(run):
    return load_file(run / "model" / "weights.safetensors")


def assert_learnt(run):
    metrics = metrics_of(run)
    assert metrics["test/accuracy"] >= 0.5 > metrics["test/majority_accuracy"]
    assert metrics["test/retrieval_irma_error_mean"] < 0.2


@pytest.mark.parametrize("method", ["forest", "discriminant", "best"])
def test_a_method_without_epochs_learns(trained, method):
    assert_learnt(trained(method))


@pytest.mark.slow
@pytest.mark.parametrize(
    "arguments",
    [(*NETWORK, "trainer.max_epochs=12", "recipe.lr=5e-3"), (*AUTOENCODER, "trainer.max_epochs=25")],
    ids=["network", "autoencoder"],
)
def test_a_network_learns_in_enough_epochs(work, irmanet, arguments):
    irmanet("train", *arguments, "hydra.run.dir=run")
    assert_learnt(work / "run")


@pytest.mark.parametrize("method", METHODS)
def test_test_images_and_their_labels_decide_nothing(work, irmanet, archive, trained, method):
    def spoil(row):
        if row["split"] == "test":
            Image.open(archive.parent / row["image"]).rotate(90).save(archive.parent / row["image"])
        return {**row, "irma_code": "1121-120-961-700"} if row["split"] == "test" else row

    rewrite(archive, spoil)
    irmanet("train", *without_demo(METHODS[method]), *ON_ARCHIVE, "hydra.run.dir=run")
    torch.testing.assert_close(weights_of(work / "run"), weights_of(trained(method)), atol=1e-6, rtol=0)
    metrics = metrics_of(work / "run")
    assert (metrics["test/images"], metrics["test/accuracy"], metrics["test/retrieval_map"]) == (12, 0, 0)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("method", "views", "stages"),
    [
        ("network", 1, ["features"]),
        ("autoencoder", 1, ["autoencoder"]),
        ("forest", 1, ["components", "vocabulary"]),
        ("discriminant", 0, ["features"] * 2),  # The images, and their mirror images.
        ("best", 0, ["features"] * 4),  # And two variants.
    ],
    ids=METHODS,
)
def test_schemes_share_what_no_label_shapes_and_get_the_same_as_alone(
    work, irmanet, trained, method, views, stages
):
    irmanet("train", "-m", *METHODS[method], "scheme=technical,irma", "hydra.sweep.dir=sweep")
    assert sorted(path.name.partition("-")[0] for path in work.glob("outputs/cache/stages*/[a-z]*")) == stages
    assert len(list(work.glob("outputs/cache/inputs-cpu/*.npy"))) == views
    second, alone = work / "sweep/scheme=irma", trained(method)
    torch.testing.assert_close(weights_of(second), weights_of(alone), atol=0, rtol=0)
    if method == "autoencoder":
        assert curves_of(second) == curves_of(alone)


def assert_chosen_on_validation(run):
    folds, metrics = read_csv(run / "folds.csv"), metrics_of(run)
    accuracies = torch.tensor([float(fold["val/accuracy"]) for fold in folds], dtype=torch.float64)
    assert metrics["cv_mean/val/accuracy"] == pytest.approx(accuracies.mean().item())
    assert metrics["cv_std/val/accuracy"] == pytest.approx(accuracies.std().item())
    assert metrics["cv/chosen_fold"] == accuracies.argmax() + 1
    assert metrics["test/irma_error"] == pytest.approx(float(folds[accuracies.argmax()]["test/irma_error"]))


@pytest.mark.slow
@pytest.mark.parametrize(
    "arguments",
    [
        (*NETWORK, "split.folds=2", "recipe.head.epochs=1", "trainer.max_epochs=1"),
        (*AUTOENCODER, "split.folds=3", "trainer.max_epochs=2"),
        (*FOREST, "split.folds=2"),
        (*DISCRIMINANT, "split.folds=3"),
    ],
    ids=["network", "autoencoder", "forest", "discriminant"],
)
def test_cross_validation_reports_each_fold_and_chooses_on_validation(work, irmanet, arguments):
    irmanet("train", *arguments, "split.refit=false", "hydra.run.dir=run")
    assert_chosen_on_validation(work / "run")


@pytest.fixture(scope="module")
def best_folds(shared, warm, irmanet, trained):
    """A run of the best recipe that keeps its folds. It takes the features from the run that refits."""
    outputs = trained("best").parents[1]

    def train(folder):
        warm(folder)
        for file in outputs.glob("cache/stages*/features-*.safetensors"):
            link = folder / "outputs" / file.relative_to(outputs)
            link.parent.mkdir(exist_ok=True)
            os.link(file, link)
        irmanet("train", *BEST, "split.refit=false", "hydra.run.dir=run")

    return shared("best-folds", train) / "run"


def test_the_best_recipe_can_choose_a_fold_on_validation(best_folds):
    assert_chosen_on_validation(best_folds)


def test_a_folds_validation_images_shape_only_its_calibration_in_the_best_recipe(
    work, irmanet, archive, best_folds
):
    splits = read_csv(best_folds / "splits.csv")
    for image in (archive.parent / row["image_id"] for row in splits if row["fold1"] == "val"):
        Image.open(image).rotate(90).save(image)
    irmanet("train", *without_demo(BEST), *ON_ARCHIVE, "split.refit=false", "hydra.run.dir=run")
    assert read_csv(work / "run/splits.csv") == splits
    before, after = (load_file(run / "folds/fold1/weights.safetensors") for run in (best_folds, work / "run"))
    changed = {name for name in before if not torch.allclose(before[name], after[name], atol=1e-6, rtol=0)}
    assert {name.partition(".")[0] for name in changed} == {"calibration"}


def test_early_stopping_ends_on_the_best_epoch(work, irmanet):
    overfitting = "model.mlp.lr=0.05", "model.label_smoothing=0", "split.validation=0.3"
    patience = "trainer.max_epochs=200", "model.mlp.patience=2", "model.reduction=0"
    irmanet("train", *AUTOENCODER, *overfitting, *patience, "hydra.run.dir=run")
    losses = [value for (name, _), value in curves_of(work / "run").items() if name == "mlp/val_loss"]
    assert losses.index(min(losses)) == len(losses) - 3
    images = next(work.glob("outputs/cache/demo/*/labels.csv"))
    codes = {row["image"]: row["irma_code"] for row in read_csv(images)}
    held_out = [row["image_id"] for row in read_csv(work / "run/split.csv") if row["split"] == "val"]
    annotator = Annotator.load(work / "run")
    annotator.calibration.temperature.fill_(1)
    rows = [row for _, row in annotator.stream(images.parent / name for name in held_out)]
    chances = [
        row.probabilities[0, annotator.classes.index(codes[n])] for row, n in zip(rows, held_out, strict=True)
    ]
    assert -torch.stack(chances).log().mean().item() == pytest.approx(min(losses), rel=1e-3)


def test_the_autoencoders_options_work_together(work, irmanet):
    options = ("features=raw50", "model.activation=tanh", "model.augmented_copies=2", "model.fine_tune=true")
    irmanet("train", *AUTOENCODER, *options, "trainer.max_epochs=2", "hydra.run.dir=run")
    head = json.loads((work / "run/model/annotator.json").read_text())["head"]
    assert head["arguments"]["encoder"] == [256, 192, 128]
    last_steps = dict(list(curves_of(work / "run")))
    assert last_steps["joint/train_accuracy"] == 2 * 12  # Three times 32 images, in batches of 8.
    assert (work / "run/pictures/reconstructions.png").exists()


def test_without_a_reduction_the_mlp_learns_from_the_noisy_features_themselves(work, irmanet):
    alone = (*AUTOENCODER, "model.reduction=0", "model.mlp.schedule=one_cycle")
    irmanet("train", "-m", *alone, "model.noise=0,3", "hydra.sweep.dir=sweep")
    clean, noisy = (curves_of(work / f"sweep/model.noise={noise}") for noise in (0, 3))
    assert {name.partition("/")[0] for name, _ in clean} == {"mlp"}
    assert clean["mlp/train_loss", 16] < noisy["mlp/train_loss", 16]


def test_images_without_a_class_are_queries_but_are_not_scored(work, irmanet, archive):
    rewrite(
        archive,
        lambda row: {**row, "05_class": "\\N" if "-500-" in row["irma_code"] else row["irma_code"][9:12]},
    )
    short = (*without_demo(AUTOENCODER), "trainer.max_epochs=1")
    irmanet("train", *short, *ON_ARCHIVE, "scheme=irma2005", "hydra.run.dir=run")
    metrics = metrics_of(work / "run")
    assert (metrics["test/images"], metrics["test/retrieval_images"]) == (10, 12)
    assert "test/irma_error" not in metrics
    assert sum(not row["truth"] for row in read_csv(work / "run/predictions.csv")) == 2


def test_precomputed_features_need_no_image_files(work, irmanet, archive, trained):
    rows = [(row["image"], *map(ord, row["irma_code"])) for row in read_csv(archive)]
    write_csv(work / "features.csv", ["image_id", *(f"f{n}" for n in range(16))], rows)
    for image in archive.parent.rglob("*.png"):
        image.unlink()
    given = (
        "model=autoencoder",
        "features=precomputed",
        "features.file=features.csv",
        "trainer.max_epochs=1",
    )
    irmanet(
        "train", *ON_ARCHIVE, *given, "retrieval.top_classes=null", "hydra.run.dir=run", "output_root=new"
    )
    assert (work / "new/mlflow.db").exists()
    assert metrics_of(work / "run")["test/retrieval_irma_error"] == 0
    (work / "a.pgm").write_bytes(b"P5 20 20 255\n" + bytes(400))
    assert "precomputed features" in irmanet("predict", "run", "a.pgm", expect=1).err
    assert (
        "cannot be combined" in irmanet("ensemble", "run", trained("forest"), "--out", "both", expect=1).err
    )


@pytest.mark.slow
def test_the_radon_grid_is_exactly_the_papers_cells():
    radon = compose_launch(["experiment=radon_grid"], multirun=False).jobs
    cells = {
        (*job.config.method.features.model_dump().values(), job.config.method.model.reduction)
        for job in radon
    }
    kinds = [("radon", n, 25) for n in (8, 10, 16, 20)] + [("hog", n, 8, 25) for n in (4, 8, 10, 16)]
    assert cells == {
        (size, *kind) for size in (32, 64, 128, 256) for kind in [*kinds, ("raw", 25), ("raw", 50)]
    }


@pytest.mark.slow
def test_the_annotation_grid_is_exactly_the_papers_cells():
    def cells(*fixed):
        jobs = compose_launch(["experiment=annotation_grid", *fixed], multirun=False).jobs
        return [(job.choices["model"], job.choices["input"], job.choices["scheme"]) for job in jobs]

    # Two slices through the 90 cells: three models on six inputs, and five schemes.
    for cut, count in ((cells("scheme=irma"), 18), (cells("model=inception_v3", "input=original"), 5)):
        assert len(set(cut)) == len(cut) == count


def test_the_radon_papers_setting_is_uncapped_and_has_ten_folds():
    (job,) = compose_launch(["experiment=radon_paper"], multirun=False).jobs
    method = job.config.method
    assert method.model.widths(method.features.width) == [5808, 4356]
    assert (job.config.split.folds, job.config.scheme.name) == (10, "irma2005")


def test_slims_schedule_has_its_defined_rates():
    (job,) = compose_launch(["experiment=annotation_paper"], multirun=False).jobs
    train = np.arange(12677)
    batches = RadiographDataModule.for_stage(train, train, train, train[:0], batch_size=32, seed=0)
    first = job.config.method.first_phase(batches)
    second = job.config.method.second_phase(batches, job.config.trainer)
    assert (first.steps, set(rates_of(first))) == (1000, {0.01})
    assert (second.steps, second.optimiser, second.weight_decay) == (10_000, "rmsprop", 4e-5)
    # Two epochs are int(2 * 12677 / 32) = 792 steps.
    rates = np.array(rates_of(second))[[0, 791, 792, 9999]]
    assert rates == pytest.approx([0.01, 0.01, 0.0094, 0.01 * 0.94**12])


def test_slims_first_phase_moves_only_the_head_and_the_second_everything(work, irmanet, monkeypatch):
    before, moved = {}, {}

    def remember(module):
        before.update({name: weight.clone() for name, weight in module.named_parameters()})

    def compare(module):
        assert "body.network.conv1.0.weight" in before
        moved[module.stage] = [name for name, now in module.named_parameters() if not now.equal(before[name])]

    monkeypatch.setattr(Classifier, "setup", lambda module, stage: remember(module))
    monkeypatch.setattr(Classifier, "on_fit_end", compare)
    slim = "experiment=annotation_paper", "recipe.auxiliary_loss=0", "recipe.head.steps=3"
    irmanet("train", *NETWORK[:5], *slim, "trainer.max_steps=1")
    assert moved["head"] == ["head.2.weight", "head.2.bias"]
    assert "body.network.conv1.0.weight" in moved["finetune"]


@pytest.mark.gpu
@pytest.mark.parametrize("method", METHODS)
def test_a_model_from_a_gpu_predicts_alike_on_a_cpu(trained, demo_table, method):
    images = sorted(demo_table.parent.rglob("*.png"))[::3]
    on_gpu, on_cpu = (Annotator.load(trained(method), device).predict(images) for device in ("cuda", "cpu"))
    assert [p.label for p in on_gpu] == [p.label for p in on_cpu]
    assert [p.confidence for p in on_gpu] == pytest.approx([p.confidence for p in on_cpu], abs=1e-4)


@pytest.mark.slow
def test_the_official_protocol_on_edge_histograms(work, irmanet, real_data):
    folder = real_data / "irma-2009"
    given = ("model=autoencoder", "features=precomputed", f"features.file={folder / 'edge-histograms.csv'}")
    plain = ("retrieval.top_classes=null", "retrieval.weighted=false", "features.standardised=false")
    data = "data=irma", f"data.root={folder}"
    quick = "trainer.max_steps=1", "model.hidden=[8]", "split.validation=0"
    irmanet("train", *data, *given, *plain, *quick, "hydra.run.dir=run")
    metrics = metrics_of(work / "run")
    assert metrics["test/images"] == 1733
    assert metrics["test/retrieval_irma_error"] == pytest.approx(308.97, abs=1.5)  # Plain nearest neighbour.
    assert "the official split" in irmanet("report", "run").out

"""Inputs of more than 512 pixels or 8 bits: what reaches a model, and what stays as it was."""

import numpy as np
import psutil
import pytest
import torch
from PIL import Image

from irmanet import Annotator, ops
from irmanet.core.files import write_csv
from irmanet.data.dataset import read_source
from irmanet.data.readers import images
from irmanet.data.readers.decoding import Resolution
from irmanet.data.readers.images import has_more_than_8_bits, read_copies
from irmanet.data.sources import TableSource
from irmanet.data.splits import related_groups
from irmanet.irma import Scheme
from irmanet.launch.hydra.overrides import packaged
from irmanet.models.annotator.ensemble import Ensemble
from irmanet.models.backbone import Backbone
from irmanet.models.flags import Novelty
from irmanet.models.heads import LinearHead
from irmanet.models.inputs.cache import InputCache, MappedRows
from irmanet.models.inputs.field import square_input
from irmanet.models.inputs.low_bits import keep_input_in_float32
from irmanet.models.inputs.prepare import InputSettings, Layer
from irmanet.models.retrieval import Ranking
from irmanet.runs.migration import migrated
from irmanet.training.batches import Rows

CPU = torch.device("cpu")


def settings(option="original", **changes):
    return InputSettings(**packaged("input", option) | changes)


def noise(shape, levels=4096, seed=0):
    return np.random.default_rng(seed).integers(levels, size=shape, dtype=np.uint16)


def source_of(folder, pictures):
    for name, pixels in pictures.items():
        Image.fromarray(pixels).save(folder / name)
    write_csv(folder / "labels.csv", ("image", "label"), ((name, "a") for name in pictures))
    return TableSource(name="table", file=folder / "labels.csv")


def model_of(prepare):
    backbone = Backbone("test_resnet", 32, 1)
    head, ranking = (
        LinearHead(backbone.width, 2, 0.0, False),
        Ranking(top_classes=None, weighted=False, distance="cosine"),
    )
    torch.nn.init.normal_(head.layers[-1].weight)
    model = Annotator(prepare, backbone, head, Scheme(name="column", column="label"), ["a", "b"], ranking)
    model.novelty = Novelty.of(torch.rand(8, backbone.width), torch.arange(8))
    return model


@pytest.mark.parametrize("name", ["a.png", "a.tif"])
def test_every_pixel_and_level_of_a_12_bit_file_reaches_the_batch(tmp_path, name):
    pixels = noise((520, 520))
    cache = InputCache(tmp_path, read_source(source_of(tmp_path, {name: pixels}), tmp_path), CPU)
    batch = Rows(cache.rows(square_input(settings(bits=16), 520)), False).take(np.array([0]), CPU)
    assert np.array_equal((batch[0, 0].flip(-1) * 4095).round(), pixels[:, ::-1])
    assert has_more_than_8_bits(tmp_path / name)


def test_files_that_differ_only_in_their_low_bits_get_their_own_rows(tmp_path):
    coarse = noise((40, 40), 255) * 257
    source = source_of(tmp_path, {"a.png": coarse, "b.png": coarse + 16})
    dataset = read_source(source, tmp_path)
    assert dataset.records[0].content == dataset.records[1].content
    rows = InputCache(tmp_path, dataset, CPU).rows(square_input(settings(bits=16), 40))
    assert (rows[1] - rows[0] == 16).all()


def test_flat_images_are_copies_only_if_their_low_bits_agree(tmp_path):
    one, other = (2048 + noise((40, 40), 4, seed) for seed in (0, 1))
    records = read_source(source_of(tmp_path, {"a.png": one, "b.png": other, "c.tif": one}), tmp_path).records
    assert len({record.content for record in records}) == 1
    assert sorted(related_groups(records)) == [[0, 2], [1]]


def test_the_high_pass_filter_flattens_a_ramp_and_raises_one_level_of_4096():
    ramp = torch.linspace(0, 1, 64).expand(1, 1, 64, 64).clone()
    assert (ops.high_pass(ramp) - 0.5).abs().max() < 1e-3
    ramp[..., 30, 30] += 1 / 4096
    assert ops.high_pass(ramp)[..., 30, 30] > 0.54


def test_an_images_high_pass_layer_does_not_depend_on_its_batch():
    batch, layer = torch.from_numpy(noise((20, 1, 64, 64))), Layer(name="highpass", strength=2**-12)
    assert torch.equal(layer.apply(batch)[3:4], layer.apply(batch[3:4]))


def test_a_file_is_decoded_once_and_its_hashes_do_not_depend_on_the_resolution(tmp_path, monkeypatch):
    source, decoded, read = source_of(tmp_path, {"a.png": noise((600, 40))}), [], images.read_picture
    monkeypatch.setenv("IRMANET_READERS", "0")
    monkeypatch.setattr(images, "read_picture", lambda *given: decoded.append(given) or read(*given))
    prepare = square_input(settings(bits=16, working_size=600), 32)
    dataset = read_source(source, tmp_path, reduced=True, resolution=prepare.resolution)
    InputCache(tmp_path, dataset, CPU).rows(prepare)
    assert len(decoded) == 1
    assert dataset == read_source(source, tmp_path / "other", reduced=True)


def test_a_jpeg_is_reduced_no_further_than_the_working_copy_allows(tmp_path):
    Image.fromarray(noise((1100, 64), 256).astype(np.uint8)).save(path := tmp_path / "a.jpg")
    wanted = [Resolution(side, 8, reduced) for side in (512, 768) for reduced in (True, False)]
    small, small_in_full, large, large_in_full = read_copies(path, wanted)
    assert not np.array_equal(small, small_in_full)
    assert np.array_equal(large, large_in_full)
    assert len(large) == 768
    assert not has_more_than_8_bits(path)


def test_clahe_of_16_bits_is_that_of_8_bits_with_the_levels_between():
    deep = torch.from_numpy(noise((1, 1, 256, 256), 2**15) + 2**14)
    clahe = Layer(name="clahe", strength=0.01)
    result, expected = (ops.to_unit(clahe.apply(one)) for one in (deep, ops.to_bytes(ops.to_unit(deep))))
    assert (result - expected).abs().mean() < 0.01
    raised = ops.to_unit(clahe.apply((deep.int() | 16).to(torch.uint16)))
    assert torch.equal(raised > result, deep.int() & 16 == 0)


def test_the_first_layer_tells_levels_apart_that_bfloat16_would_merge():
    backbone, seen = Backbone("test_resnet", 32, 1).eval(), []
    keep_input_in_float32(backbone)
    backbone.network.conv1[0].register_forward_hook(lambda *call: seen.append(call[-1]))
    with torch.autocast("cpu"):
        backbone(torch.tensor([4094 / 4095, 1.0]).view(2, 1, 1, 1).expand(2, 1, 32, 32))
    assert (seen[0][0] != seen[0][1]).float().mean() > 0.99


@pytest.mark.slow
def test_each_model_of_an_ensemble_gets_the_input_that_was_cached_for_it(tmp_path):
    pixels = noise((600, 48))
    cache = InputCache(tmp_path, read_source(source_of(tmp_path, {"a.png": pixels}), tmp_path), CPU)
    inputs = [settings(), settings("padded_layered", bits=16, working_size=600), settings("field", bits=16)]
    members = [model_of(square_input(one, 32)) for one in inputs]
    cached = torch.cat([ops.to_unit(torch.tensor(cache.rows(one.prepare))).flatten(1) for one in members], 1)
    Annotator.of_ensemble(Ensemble(members, "mean")).save(tmp_path / "model")
    ensemble = Annotator.load(tmp_path / "model")
    for image in (tmp_path / "a.png", pixels, torch.from_numpy(pixels)):
        assert torch.equal(ensemble.inputs(image), cached)
    assert np.allclose(ensemble.predict(pixels)[0].embedding, ensemble(cached)[0][0].detach(), atol=1e-5)
    (explanation,) = ensemble.explain(pixels)
    assert explanation.heat.shape == explanation.pixels.shape == pixels.shape
    assert explanation.pixels.dtype == np.uint8


def test_an_earlier_config_above_512_pixels_keeps_its_input_and_is_told_so(capsys):
    stored = packaged("input", "original") | {"size": 768}
    del stored["working_size"], stored["bits"]
    earlier = InputSettings(**migrated({"input": stored})["input"])
    assert earlier.channels(768) == [{"name": "original", "strength": 0.0}]
    assert [earlier.side_for_crops(size, 0.875) for size in (200, 299, 768)] == [400, 512, 768]
    earlier.log_lost_detail([])
    assert "input.working_size=null" in capsys.readouterr().err
    assert settings(size=768).side_for_crops(768, 0.75) == 1024


def test_cached_rows_do_not_stay_in_memory(tmp_path):
    np.lib.format.open_memmap(path := tmp_path / "rows.npy", "w+", np.uint8, (64, 2**20))
    rows = MappedRows.open(path)
    assert not any(rows[[at]].any() for at in range(len(rows)))
    (mapped,) = (one for one in psutil.Process().memory_maps() if one.path == str(path))
    assert mapped.rss < rows.nbytes / 4


def test_cached_rows_are_read_on_a_system_without_madvise(tmp_path, monkeypatch):
    monkeypatch.delattr("mmap.MADV_DONTNEED")  # As on Windows.
    np.save(path := tmp_path / "rows.npy", np.eye(2))
    assert MappedRows.open(path)[[1]].tolist() == [[0, 1]]

"""What is stored or predicted is computed in true float32, whatever the process has chosen."""

import numpy as np
import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from irmanet import Annotator, ops
from irmanet.data.dataset import read_source
from irmanet.data.sources import DemoSource
from irmanet.models.backbone import Backbone
from irmanet.models.inference import infer
from irmanet.models.inputs.cache import InputCache
from irmanet.models.inputs.prepare import SquareImages

CPU = torch.device("cpu")
GPU_OPERATIONS = (torch.backends.cudnn.conv, torch.backends.cuda.matmul)


def gpu_precisions():
    return tuple(operation.fp32_precision for operation in GPU_OPERATIONS)


class PrecisionSpy(TorchDispatchMode):
    """Notes how a GPU would compute each convolution and matrix product."""

    def __init__(self):
        super().__init__()
        self.seen = set()

    def __torch_dispatch__(self, op, types, arguments=(), options=None):
        if op.overloadpacket.__name__ in ("convolution", "mm", "addmm", "bmm"):
            self.seen.add((arguments[0].dtype, *gpu_precisions()))
        return op(*arguments, **options or {})


@pytest.fixture
def tf32():
    before = gpu_precisions()
    for operation in GPU_OPERATIONS:
        operation.fp32_precision = "tf32"
    yield
    for operation, precision in zip(GPU_OPERATIONS, before, strict=True):
        operation.fp32_precision = precision


def demo_cache(folder, device=CPU):
    return InputCache(folder, read_source(DemoSource(name="demo", images=24, seed=0), folder), device)


@pytest.mark.parametrize("path", ["infer", "predict", "inputs", "cache", "sift"])
def test_no_product_is_rounded_and_the_callers_choice_comes_back(trained, demo_table, tmp_path, tf32, path):
    network, forest = (Annotator.load(trained(method), CPU) for method in ("network", "forest"))
    image = next(demo_table.parent.rglob("*.png"))
    work = {
        "infer": lambda: infer(network.embed, np.zeros((2, 3, 48, 48), np.uint8), CPU, "test"),
        "predict": lambda: network.predict(image),
        "inputs": lambda: forest.inputs([image]),
        "cache": lambda: demo_cache(tmp_path).rows(forest.prepare),
        "sift": lambda: ops.dense_sift(torch.zeros(1, 1, 48, 48)),
    }
    with torch.autocast("cpu"), PrecisionSpy() as spy:
        work[path]()
    assert spy.seen == {(torch.float32, "ieee", "ieee")}
    assert gpu_precisions() == ("tf32", "tf32")


def test_float32_holds_until_the_last_of_two_overlapping_users_leaves(tf32):
    first, second = ops.true_float32(), ops.true_float32()
    first.__enter__()
    second.__enter__()
    first.__exit__(None, None, None)
    between = gpu_precisions()
    second.__exit__(None, None, None)
    assert (between, gpu_precisions()) == (("ieee", "ieee"), ("tf32", "tf32"))


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_each_kind_of_device_caches_for_itself_under_one_key(tmp_path, device):
    prepare = SquareImages([{"name": "clahe", "strength": 0.01}], ["repeat"], 32)
    cache = demo_cache(tmp_path, torch.device(device))
    assert cache.rows(prepare).filename.parent.name == f"inputs-{device}"
    assert [path.name for path in tmp_path.glob("images*/clahe*/")] == [f"clahe-0.01-{device}"]
    assert cache.key(prepare) == demo_cache(tmp_path).key(prepare)


@pytest.mark.gpu
@pytest.mark.parametrize("architecture", ["inception_v3", "vit_small_patch16_224"])
def test_a_gpu_gives_the_features_that_a_cpu_does(tf32, architecture):
    torch.manual_seed(0)
    backbone, rows = Backbone(architecture, 160, grid=2), torch.randint(256, (4, 3, 160, 160)).byte().numpy()
    on_cpu, on_gpu = (infer(backbone, rows, torch.device(device), "test") for device in ("cpu", "cuda"))
    assert (on_gpu - on_cpu).norm() < 2e-5 * on_cpu.norm()

"""The emulated card refuses, counts and fails as CUDA does. The other tests here rely on that."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F

from tests.emulated.emulator import NO_KERNELS, OLD_DRIVER


def on_card(*shape):
    return torch.rand(*shape, device="cuda")


def test_a_network_on_the_card_gets_the_gradients_that_it_does_on_the_cpu(card):
    torch.manual_seed(0)
    network = torch.nn.Sequential(torch.nn.Conv2d(1, 2, 3), torch.nn.BatchNorm2d(2), torch.nn.ReLU())
    images = torch.rand(2, 1, 8, 8)
    on_cpu = torch.autograd.grad(network(images).sum(), network[0].weight)[0]
    assert not card.ops
    network.cuda()(images.cuda()).sum().backward()
    assert network[0].weight.grad.device == torch.device("cuda:0")
    torch.testing.assert_close(network[0].weight.grad.cpu(), on_cpu)
    assert card.ops["convolution"] == card.ops["convolution_backward"] == 1


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda: on_card(2) + torch.ones(2), "same device"),
        (lambda: torch.ones(()).add_(on_card(2).sum()), "same device"),
        (lambda: torch.cat([on_card(2), torch.ones(2)]), "same device"),
        (lambda: torch.nn.Linear(2, 2)(on_card(1, 2)), "same device"),
        (lambda: on_card(2).index_select(0, torch.tensor([0])), "same device"),
        (lambda: torch.ones(2)[on_card(2).argsort()], "indices should be"),
        (lambda: on_card(2).numpy(), "can't convert cuda:0"),
        (lambda: np.asarray(on_card(2)), "can't convert cuda:0"),
        (lambda: on_card(2, 2).long() @ on_card(2, 2).long(), "not implemented for"),
        (lambda: torch.rand(2, device="cuda", generator=torch.Generator()), "for generator"),
        (lambda: torch.histogram(on_card(4), 2), "'CUDA' backend"),
    ],
)
@pytest.mark.parametrize("mode", [torch.enable_grad, torch.inference_mode])
def test_what_cuda_refuses_is_refused(mistake, message, mode):
    with mode(), pytest.raises((RuntimeError, TypeError), match=message):
        mistake()


def test_an_op_without_a_deterministic_kernel_is_refused_on_request():
    def backward():
        F.adaptive_avg_pool2d(on_card(1, 1, 5, 5).requires_grad_(), 2).sum().backward()

    backward()
    torch._C._set_deterministic_algorithms(True)
    try:
        with pytest.raises(RuntimeError, match="does not have a deterministic implementation"):
            backward()
    finally:
        torch._C._set_deterministic_algorithms(False)


@pytest.mark.parametrize(
    ("action", "op"),
    [
        (lambda x: x.sum().item(), "_local_scalar_dense"),
        (lambda x: bool(x.any()), "_local_scalar_dense"),
        (lambda x: x.tolist(), "_to_copy"),
        (lambda x: x[x > 0], "index"),
        (lambda x: x[[0, 1]], None),
        (lambda x: torch.tensor([1.0], device="cuda"), "_to_copy"),
        (lambda x: torch.linalg.inv(x), "_linalg_check_errors"),
    ],
)
def test_a_wait_is_counted_with_its_line(card, action, op):
    action(on_card(2, 2))
    [(name, line)] = card.syncs
    assert (name, line) == (op or name, f"test_emulator.py:{action.__code__.co_firstlineno}")


def test_queued_work_is_no_wait(card):
    values = torch.ones(4).pin_memory().to("cuda", non_blocking=True) * torch.tensor(2.0)
    values[values > 1] = 0
    values[values.argsort()].sum()
    assert not card.syncs


def test_the_card_has_its_own_random_numbers():
    torch.manual_seed(0)
    host, first = torch.get_rng_state(), on_card(4)
    assert torch.equal(torch.get_rng_state(), host)
    torch.default_generator.manual_seed(0)
    assert not torch.equal(on_card(4), first)
    torch.cuda.manual_seed_all(0)
    assert torch.equal(on_card(4), first)


def test_an_old_driver_fails_at_the_first_use(card):
    card.fault = OLD_DRIVER
    assert torch.cuda.is_available()
    for use in (lambda: torch.empty(1, device="cuda"), torch.cuda.get_device_name, torch.cuda.mem_get_info):
        with pytest.raises(RuntimeError, match="driver on your system is too old"):
            use()


def test_a_card_without_kernels_copies_but_does_not_compute(card):
    card.fault = NO_KERNELS
    with pytest.warns(UserWarning, match="compute capability"):
        values = torch.ones(2).cuda()
    assert values.tolist() == [1, 1]
    with pytest.raises(torch.AcceleratorError, match="no kernel image"):
        values + 1


def test_memory_runs_out_and_comes_back(card):
    card.memory = card.used + 1000
    view = on_card(200)[:10]
    assert torch.cuda.mem_get_info()[0] == 200
    with pytest.raises(torch.OutOfMemoryError, match="CUDA out of memory"):
        on_card(100)
    del view
    assert torch.cuda.mem_get_info()[0] == 1000

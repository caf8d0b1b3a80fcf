"""Winograd's convolution gives torch's values and gradients, and is used only where it does."""

import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.data import TensorDataset

from plfed import FederatedDataModule
from plfed.algorithms import Local
from plfed.engine import winograd
from plfed.engine.shortcuts import find_shortcuts
from tests.engine.support import Net, assert_close, by_hand, fit


@pytest.fixture(autouse=True)
def calls(monkeypatch):
    torch.manual_seed(0)
    made, convolve = [], winograd.convolve
    monkeypatch.setattr(winograd, "convolve", lambda *arguments: made.append(1) or convolve(*arguments))
    return made


def images(count=10, dtype=torch.float32):
    return torch.randn(count, 64, 14, 14, dtype=dtype).contiguous(memory_format=torch.channels_last)


def with_gradients(y, leaves):
    return y, *torch.autograd.grad(y.sin().sum(), leaves)


@pytest.mark.parametrize("tile", winograd.TILES)
@pytest.mark.parametrize(
    ("shape", "padding"), [((14, 14), (0, 0)), ((5, 5), (0, 0)), ((7, 16), (2, 1)), ((1, 12), (2, 0))]
)
def test_values_and_gradients_are_those_of_conv2d(tile, shape, padding):
    sizes = (2, 3, *shape), (4, 3, 5, 5), (4,)
    x, weight, offsets = (torch.randn(size, dtype=torch.float64, requires_grad=True) for size in sizes)
    for bias, used in ((offsets, (x, weight, offsets)), (None, (x, weight))):
        found = winograd.convolve(x, weight, bias, padding, tile)
        assert found.is_contiguous(memory_format=torch.channels_last)
        assert_close(with_gradients(found, used), with_gradients(F.conv2d(x, weight, bias, padding=padding), used))


def test_float32_keeps_more_than_four_digits(calls):
    layer, x = nn.Conv2d(64, 64, 5), images()
    found, exact = winograd.forward(layer, x), layer.double()(x.double())
    assert calls
    assert (found - exact).norm() < 2e-5 * exact.norm()


def test_other_inputs_go_to_torch(calls):
    layer = nn.Conv2d(64, 64, 5)
    for x in (images(1), images(0), images().contiguous(), images()[0]):
        assert torch.equal(winograd.forward(layer, x), layer(x))
    with torch.autocast("cpu", torch.bfloat16):
        assert winograd.forward(layer, images()).dtype == torch.bfloat16
    with pytest.raises(RuntimeError, match="64 channels"):
        winograd.forward(layer, images()[:, :60])
    winograd.forward(layer.double(), images(dtype=torch.float64))
    assert not calls


def test_other_layers_are_left_alone():
    class Own(nn.Conv2d):
        pass

    options = {"stride": 2}, {"dilation": 2}, {"groups": 2}, {"padding": "same"}, {"padding_mode": "reflect"}
    hooked, plain = nn.Conv2d(2, 2, 5), nn.Conv2d(2, 2, 5, padding=2)
    hooked.register_forward_hook(print)
    others = [Own(2, 2, 5), nn.Conv2d(2, 2, 3), hooked, *(nn.Conv2d(2, 2, 5, **own) for own in options)]
    assert list(find_shortcuts([*others, plain])) == [plain]


@pytest.mark.parametrize("executor", ["auto", "batched"])
def test_a_network_trains_as_in_plain_pytorch(executor, calls):
    body = nn.Sequential(nn.Conv2d(1, 64, 1), nn.Conv2d(64, 64, 5), nn.Tanh(), nn.AvgPool2d(10), nn.Flatten())
    model = Net(body, nn.Linear(64, 3)).float()
    train = {client: TensorDataset(torch.randn(10, 1, 14, 14), torch.randint(3, (10,))) for client in "ab"}
    trainer = fit(model, FederatedDataModule.from_clients(train, batch_size=None), Local(steps=2), 1, executor=executor)
    assert calls
    assert "forward" not in vars(body[1])
    assert_close(trainer.client_state_dict("a"), dict(by_hand(model, train["a"], 2)), 1e-5)

import math

import pytest
import torch
from torch import nn

from plfed.client import overrides
from plfed.data import DataInfo
from plfed.models import CNN, MLP, Linear

CIFAR, MNIST = (3, 32, 32), (1, 28, 28)


def count(module):
    return sum(parameter.numel() for parameter in module.parameters())


@pytest.mark.parametrize(
    ("model", "shape", "classes", "published"),
    [
        (CNN(), CIFAR, 10, 307_842),
        (CNN(channels=[64, 128], hidden=[256, 128], dropout=0.6), CIFAR, 100, 1_075_044),
        (CNN(channels=[32, 64], hidden=[512]), MNIST, 10, 582_026),
        (CNN(channels=[32, 64], hidden=[512]), CIFAR, 10, 878_538),
        (MLP(hidden=[512, 256, 64]), MNIST, 10, 550_346),
    ],
)
def test_the_papers_networks_have_their_published_sizes(model, shape, classes, published):
    model.build(DataInfo(shape, classes))
    assert count(model) == published


@pytest.mark.parametrize("kind", [Linear, MLP, CNN])
@pytest.mark.parametrize("shape", [(1, 8, 8), MNIST, (28, 28), (3, 9, 40)])
def test_any_image_gives_a_logit_a_class(kind, shape):
    model = kind(input_shape=shape, num_classes=7)
    assert model(torch.zeros(2, *shape)).shape == (2, 7)
    assert not overrides(model, "forward", "training_step", "validation_step", "test_step", "predict_step")
    assert not any(isinstance(layer, nn.Dropout) for layer in model.modules())


def test_head_layers_moves_the_split():
    model = MLP([5, 4], head_layers=2, batch_norm=True, input_shape=[6], num_classes=3)
    assert count(model.body) == (6 * 5 + 5) + 2 * 5
    assert count(model.head) == (5 * 4 + 4) + 2 * 4 + (4 * 3 + 3)


def test_linear_is_a_head_alone_or_a_product():
    plain, product = Linear(input_shape=[6], num_classes=3), Linear(2, False, input_shape=[6], num_targets=1)
    assert (count(plain.body), count(plain.head)) == (0, 21)
    assert [tuple(weight.shape) for weight in product.parameters()] == [(2, 6), (1, 2)]


def test_building_again_keeps_what_still_fits():
    model = MLP().double()
    model.build(DataInfo((4,), 3))
    body, head = model.body, model.head
    model.build(DataInfo((4,), 3))
    assert (model.body, model.head) == (body, head)
    model.build(DataInfo((4,), 5))
    assert model.body is body
    assert model(torch.zeros(1, 4, dtype=torch.float64)).shape == (1, 5)
    model.build(DataInfo((9,), 5))
    assert model(torch.zeros(1, 9, dtype=torch.float64)).shape == (1, 5)


def test_a_stated_class_count_survives_data_that_shows_fewer():
    model = MLP(num_classes=10)
    model.build(DataInfo((4,), 3))
    assert model(torch.zeros(1, 4)).shape == (1, 10)


@pytest.mark.parametrize("target", [torch.tensor([1.0, 7.0]), torch.tensor([[1.0], [7.0]])])
def test_regression_loss_and_scores(target):
    model, output = Linear(input_shape=[2], num_targets=1), torch.tensor([[4.0], [3.0]])
    assert model.loss(output, target) == 12.5
    scores = {name: float(metric(output, target)) for name, metric in model.configure_metrics().items()}
    assert scores == pytest.approx({"rmse": math.sqrt(12.5), "mae": 3.5})


def test_outputs_are_in_the_targets_units_and_the_scale_travels_with_the_weights():
    model = Linear()
    model.build(DataInfo((1,), target_mean=(1000.0,), target_std=(50.0,)))
    nn.init.ones_(model.head[0].weight)
    nn.init.zeros_(model.head[0].bias)
    fresh = Linear(input_shape=[1], num_targets=1)
    fresh.load_state_dict(model.state_dict())
    output = fresh(torch.tensor([[2.0]]))
    assert output.item() == 1100
    assert fresh.loss(output, torch.tensor([1000.0])) == 4


def test_the_optimizer_takes_the_models_settings():
    optimizer = MLP(input_shape=[2], num_classes=2, lr=0.3, momentum=0.5, weight_decay=0.01).configure_optimizers()
    assert [optimizer.defaults[key] for key in ("lr", "momentum", "weight_decay")] == [0.3, 0.5, 0.01]


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: MLP(hidden=[4], head_layers=3), "head_layers"),
        (lambda: MLP(hidden=[4, 0]), r"hidden\[1\]"),
        (lambda: MLP(lr=-1), "lr"),
        (lambda: MLP(num_classes=2, num_targets=1), "not both"),
        (lambda: MLP().load_state_dict({}), "no layers yet"),
        (lambda: MLP().build(DataInfo((9,), 2, vocab_size=5)), "LSTM"),
        (lambda: CNN(input_shape=[20], num_classes=2), "MLP"),
        (lambda: CNN(padding=0, input_shape=[1, 8, 8], num_classes=2), "shrink to nothing"),
    ],
)
def test_bad_options_name_their_cause(make, message):
    with pytest.raises(ValueError, match=message):
        make()

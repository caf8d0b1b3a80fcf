from copy import deepcopy

import pytest
import torch
from safetensors.torch import save_file
from torch import nn
from torchvision.models import resnet18

from plfed import FederatedDataModule
from plfed.client import overrides
from plfed.models import SplitModel
from plfed.training.module.binding import lent
from plfed.training.module.stand_in import TrainerStandIn
from tests.models.networks import Lit, Plain

BATCH = torch.linspace(-2, 2, 20).reshape(5, 4), torch.tensor([0, 1, 2, 2, 0])


def test_a_stock_resnet_keeps_its_outputs_and_keys():
    network, images = resnet18(num_classes=4).eval(), torch.randn(2, 3, 16, 16)
    expected, keys = network(images), list(network.state_dict())
    model = SplitModel(network, head=["layer4", "fc"])
    assert torch.equal(model(images), expected)
    assert list(model.state_dict()) == keys
    assert model.parts() == {"body": [network], "head": [network.layer4, network.fc]}
    assert not overrides(model, "training_step", "validation_step", "test_step", "predict_step")


def test_a_network_and_its_wrapper_load_each_others_weights():
    model, network = SplitModel(Plain(), "out").eval(), Plain().eval()
    model.load_state_dict(network.state_dict())
    assert torch.equal(model(BATCH[0]), network(BATCH[0]))


@pytest.mark.parametrize(("name", "listed"), [("outt", "encoder, out"), ("encoder.7", "encoder.0, encoder.1")])
def test_a_misspelt_name_lists_the_valid_ones(name, listed):
    with pytest.raises(ValueError, match=listed):
        SplitModel(Plain(), [name])


def test_group_norm_takes_the_place_and_the_scale_of_batch_norm():
    network = Plain()
    nn.init.constant_(network.encoder[1].weight, 3)
    norm = SplitModel(network, "out", group_norm=4).network.encoder[1]
    assert (type(norm), norm.num_groups, norm.weight.tolist()) == (nn.GroupNorm, 2, [3] * 6)


@pytest.mark.parametrize("group_norm", [None, 2])
@pytest.mark.parametrize(("file", "save"), [("w.safetensors", save_file), ("w.pth", torch.save)])
def test_weights_load_except_into_a_head_of_another_size(file, save, group_norm):
    stored = Plain(classes=9).state_dict()
    save(stored, file)
    state = SplitModel(Plain(), "out", weights=file, group_norm=group_norm).state_dict()
    assert torch.equal(state["encoder.0.weight"], stored["encoder.0.weight"])
    assert state["out.weight"].shape == (3, 6)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ({"out.bias": torch.zeros(3)}, "lacks.*encoder.0.weight"),
        ({**Plain().state_dict(), "extra": torch.zeros(1)}, "no place.*extra"),
        (Plain(), "more than tensors"),
        ([1], "not a state dict"),
    ],
)
def test_the_wrong_weights_are_refused(content, message):
    torch.save(content, "w.pth")
    with pytest.raises(ValueError, match=message):
        SplitModel(Plain(), "out", weights="w.pth")


def test_several_inputs_become_arguments():
    network, left, right = nn.Bilinear(2, 3, 1), torch.ones(1, 2), torch.ones(1, 3)
    model = SplitModel(network, [])
    assert model((left, right)) == model({"input2": right, "input1": left}) == network(left, right)


def test_a_lightning_module_brings_its_steps_logs_and_optimizer():
    original = SplitModel(Lit(), "out")
    model = deepcopy(original)
    logits = model.network.logits(BATCH[0])
    loss = model.training_step(BATCH, 0)
    assert loss == nn.functional.cross_entropy(logits, BATCH[1], label_smoothing=0.2)
    with lent(TrainerStandIn(model, FederatedDataModule())):
        model.training_step(BATCH, 0)
        model.test_step((BATCH[0], (logits.argmax(1) + 1) % 3), 0)
        assert model._context.logged["acc"].compute() == 0
        model.validation_step((BATCH[0], logits.argmax(1)), 0)
    assert model._context.logged["acc"].compute() == 0.5
    assert model._context.logged["smoothed"] == loss
    assert not original._context.logged
    assert model.configure_optimizers().defaults["lr"] == 0.25
    assert "log" not in vars(model.network)

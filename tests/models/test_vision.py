import pytest
import torch
from safetensors.torch import save_file
from torchvision import models

from plfed.client import overrides
from plfed.data import DataInfo
from plfed.models import TorchvisionModel
from plfed.runs.migration import Migration

SMALL = "shufflenet_v2_x0_5"


@pytest.mark.parametrize(
    ("name", "head", "separable"),
    [
        (SMALL, None, True),
        ("mobilenet_v3_small", None, True),
        ("squeezenet1_1", None, False),
        (SMALL, ["conv5", "fc"], False),
    ],
)
def test_weights_load_into_the_stock_network_and_give_its_outputs(name, head, separable):
    model, grey = TorchvisionModel(name, head), torch.randn(2, 1, 32, 32)
    model.build(DataInfo((1, 32, 32), 5))
    stock = models.get_model(name, num_classes=5).eval()
    stock.load_state_dict(model.state_dict())
    torch.testing.assert_close(model.eval()(grey), stock(grey.repeat(1, 3, 1, 1)))
    assert (not overrides(model, "forward", "parts")) == separable


def test_pretrained_weights_fill_the_body_whether_downloaded_or_local(monkeypatch):
    stored = models.get_model(SMALL).state_dict()
    monkeypatch.setattr(models.WeightsEnum, "get_state_dict", lambda *args, **kwargs: stored)
    save_file(stored, "w.safetensors")
    for weights in ("DEFAULT", "w.safetensors"):
        model = TorchvisionModel(SMALL, weights=weights, freeze_body=True, num_classes=3)
        assert torch.equal(model.state_dict()["conv1.0.weight"], stored["conv1.0.weight"])
        assert [tuple(p.shape) for p in model.parameters() if p.requires_grad] == [(3, 1024), (3,)]


def test_named_weights_get_images_as_they_were_trained_on_them_unless_a_stored_run_did_not(monkeypatch):
    weights = models.get_model_weights(SMALL).DEFAULT
    monkeypatch.setattr(
        models.WeightsEnum, "get_state_dict", lambda *args, **kwargs: models.get_model(SMALL).state_dict()
    )
    model, seen = TorchvisionModel(SMALL, weights="DEFAULT", num_classes=2).eval(), []
    model.network.conv1.register_forward_pre_hook(lambda _, inputs: seen.append(inputs[0]))
    pixels = torch.randint(256, (1, 3, 40, 32), generator=torch.Generator().manual_seed(0), dtype=torch.uint8)
    info, given = DataInfo((3, 40, 32), 2, pixel_mean=(0.5,), pixel_std=(0.5,)), pixels / 127.5 - 1
    model.build(info)
    model(given)
    # torchvision's two resizing kernels round differently, by one shade in 255.
    torch.testing.assert_close(seen[-1], weights.transforms()(pixels), atol=1.01 / 255 / 0.224, rtol=0)
    Migration(1).attributes(model)
    model.build(info)
    model(given)
    assert seen[-1].equal(given)


def test_a_new_label_set_changes_the_last_layer_only():
    model = TorchvisionModel(SMALL, image_size=32, group_norm=2)
    model.build(DataInfo((3, 8, 8), 5))
    first = model.state_dict()["conv1.0.weight"].clone()
    model.build(DataInfo((3, 8, 8), 7))
    assert model(torch.zeros(1, 3, 8, 8)).shape == (1, 7)
    assert torch.equal(model.state_dict()["conv1.0.weight"], first)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: TorchvisionModel("resnet19"), "resnet18"),
        (lambda: TorchvisionModel(weights="IMAGENET"), "IMAGENET1K_V1"),
        (lambda: TorchvisionModel().build(DataInfo((20,), 2)), "1 or 3 channels"),
        (lambda: TorchvisionModel("squeezenet1_1").build(DataInfo((3, 8, 8), 2)), "image_size"),
    ],
)
def test_bad_options_name_their_cause(make, message):
    with pytest.raises((ValueError, FileNotFoundError), match=message):
        make()

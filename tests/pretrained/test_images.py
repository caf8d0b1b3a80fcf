"""Pretrained image models, against their libraries' own preprocessing of the files."""

from pathlib import Path

import numpy as np
import peft
import pytest
import torch
import transformers as hf
from PIL import Image
from torch.utils.data import TensorDataset

from plfed import algorithms as a
from plfed.data import Digits, FederatedDataModule, ImageFolder
from plfed.export.adapters import export_adapters
from plfed.models import TimmModel, TransformersModel
from tests.pretrained.tiny import fit

timm = pytest.importorskip("timm")


def save_timm(name):
    torch.manual_seed(0)
    size = {"img_size": 32} if "vit" in name else {}
    network = timm.create_model(name, **size)
    network.pretrained_cfg |= {"input_size": (3, 32, 32), "crop_pct": 0.875, "mean": (0.2, 0.3, 0.4)}
    timm.models.save_for_hf(network, name, model_args=size, safe_serialization=True)
    return name


@pytest.fixture
def photos():
    """The files of client a, after all clients' are written."""
    rng = np.random.default_rng(0)
    for client in "ab":
        for label, low in (("dark", 0), ("light", 130)):
            (folder := Path("photos", client, label)).mkdir(parents=True)
            for number in range(4):
                coarse = Image.fromarray(rng.integers(low, low + 120, (3, 3, 3), dtype=np.uint8))
                coarse.resize((24, 20), Image.Resampling.BICUBIC).save(folder / f"{number}.png")
    return sorted(Path("photos/a").rglob("*.png"))


def predictions(fitted, data):
    return fitted.predict("a", data.read_inputs("photos/a").dataset)


def test_a_frozen_timm_body_keeps_its_statistics_and_sees_what_timm_would_show_it(photos):
    name, data = save_timm("test_resnet"), ImageFolder("photos")
    fitted = fit(TimmModel(name, freeze_body=True, lr=0.05), data, a.FedAvgFT())
    state = fitted.client_state_dict("a")
    assert state.keys() == {"fc.weight", "fc.bias"}
    network = timm.create_model(f"local-dir:{name}", pretrained=True, num_classes=2).eval()
    network.load_state_dict(state, strict=False)
    transform = timm.data.create_transform(**timm.data.resolve_model_data_config(network))
    expected = network(torch.stack([transform(Image.open(file)) for file in photos]))
    torch.testing.assert_close(predictions(fitted, data), expected, atol=2e-3, rtol=0)


@pytest.mark.parametrize(
    ("kind", "options"),
    [("test_vit", {"personal": "lora_b"}), ("test_resnet", {"lora_targets": ["conv2"], "personal": "adapter"})],
)
def test_timm_adapters_load_in_peft(photos, kind, options):
    name, data = save_timm(kind), ImageFolder("photos")
    fitted = fit(model := TimmModel(name, lora_rank=2, lr=0.02, **options), data, a.FedPer())
    base = timm.create_model(f"local-dir:{name}", pretrained=True, num_classes=2)
    loaded = peft.PeftModel.from_pretrained(base, export_adapters(fitted, "out")["a"], strict_adapter_check="error")
    inputs = model.body(torch.stack([row for (row,) in data.read_inputs("photos/a").dataset]))
    torch.testing.assert_close(loaded.eval()(inputs), predictions(fitted, data), atol=1e-4, rtol=0)


def test_a_transformers_image_model_uses_its_own_processor(photos, saved):
    name, data = saved("vit"), ImageFolder("photos", mean=[0.1] * 3, std=[2.0] * 3)
    fitted = fit(TransformersModel(name, lora_rank=2, lr=0.02), data, a.FedPer())
    folder = export_adapters(fitted, "out")["a"]
    base = hf.AutoModelForImageClassification.from_pretrained(name, config=hf.AutoConfig.from_pretrained("out"))
    assert base.config.id2label == {0: "dark", 1: "light"}
    inputs = hf.AutoImageProcessor.from_pretrained(name)([Image.open(file) for file in photos], return_tensors="pt")
    expected = peft.PeftModel.from_pretrained(base, folder, strict_adapter_check="error")(**inputs).logits
    torch.testing.assert_close(predictions(fitted, data), expected, atol=1e-4, rtol=0)


def test_grey_images_train_a_whole_network():
    data = Digits()
    fitted = fit(TimmModel(save_timm("test_resnet")), data, a.FedAvg(steps=1), 1, clients_per_round=1)
    assert fitted.global_state_dict()["bn1.num_batches_tracked"] == 1


def test_images_that_are_normalised_already_are_not_normalised_again(saved):
    images = torch.randn(4, 3, 16, 16)
    data = FederatedDataModule.from_clients({"a": TensorDataset(images, torch.tensor([0, 1, 0, 1]))})
    with pytest.raises(ValueError, match="set `preprocess=False`"):
        fit(TransformersModel(saved("vit"), lora_rank=2), data, a.FedAvg())
    model = TransformersModel(saved("vit"), lora_rank=2, preprocess=False, num_classes=2).eval()
    assert torch.equal(model(images), model.network(pixel_values=images).logits)


def test_what_timm_cannot_do_is_named():
    with pytest.raises(
        ValueError, match=r"no pretrained model called 'resnet18\.a1_in1'\. Try one of: resnet18\.a1_in1k"
    ):
        TimmModel("resnet18.a1_in1")
    with pytest.raises(ValueError, match=r"no usual place for LoRA\. Set `lora_targets` from: conv1, .*conv2"):
        TimmModel(save_timm("test_resnet"), lora_rank=2, num_classes=2)
    with pytest.raises(ValueError, match="Leave `image_size` out"):
        TimmModel(save_timm("test_vit"), image_size=40, num_classes=2)

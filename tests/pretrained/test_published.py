"""Published checkpoints. Each test runs if its model is in the Hub's cache, or ``PLFED_DOWNLOAD_MODELS`` is set."""

import os

import huggingface_hub as hub
import peft
import pytest
import torch
import transformers as hf
from PIL import Image
from sklearn.datasets import load_sample_image

from plfed.algorithms import FedPer
from plfed.data import FederatedDataModule
from plfed.export import export_adapters
from plfed.models import TimmModel, TransformersModel
from tests.pretrained.tiny import fit

FILES = ["config.json", "model.safetensors", "tokenizer*.json", "vocab.*", "merges.txt"]
REVIEWS = [("A joy from start to finish.", 1), ("Dull.", 0), ("I loved it.", 1), ("Two wasted hours, and no plot.", 0)]


def folder_of(name):
    if not os.environ.get("PLFED_DOWNLOAD_MODELS") and not hub.try_to_load_from_cache(name, "model.safetensors"):
        pytest.skip(f"{name} has not been downloaded")
    return hub.snapshot_download(name, allow_patterns=FILES, local_files_only="PLFED_DOWNLOAD_MODELS" not in os.environ)


def test_a_minilm_adapter_is_small_and_loads_in_peft():
    name, texts = folder_of("sentence-transformers/all-MiniLM-L6-v2"), [text for text, _ in REVIEWS]
    model = TransformersModel(name, lora_rank=8, personal="lora_b")
    fitted = fit(model, FederatedDataModule.from_clients({"a": REVIEWS}), FedPer())
    folder = export_adapters(fitted, "adapters")["a"]
    values = 6 * 2 * 2 * 8 * 384 + 2 * 385
    assert (folder / "adapter_model.safetensors").stat().st_size == pytest.approx(4 * values, rel=0.02)
    inputs = hf.AutoTokenizer.from_pretrained(name)(texts, padding=True, return_tensors="pt")
    found = peft.AutoPeftModelForSequenceClassification.from_pretrained(folder)(**inputs).logits
    torch.testing.assert_close(found, fitted.predict("a", [(text,) for text in texts]), atol=1e-5, rtol=0)


def test_distilgpt2s_perplexity_is_that_of_transformers():
    name, text = folder_of("distilbert/distilgpt2"), "Now is the winter of our discontent"
    data = FederatedDataModule.from_clients({"a": ["To be"]}, test={"a": [text]})
    found = fit(TransformersModel(name, lora_rank=2), data, FedPer(), 0).test(verbose=False)["test/personal/perplexity"]
    ids = hf.AutoTokenizer.from_pretrained(name)(text, return_tensors="pt")["input_ids"]
    expected = hf.AutoModelForCausalLM.from_pretrained(name)(ids, labels=ids).loss.exp()
    assert found == pytest.approx(expected.item(), rel=1e-4)


def test_resnet18_sees_a_photograph_as_timm_shows_it():
    timm, name = pytest.importorskip("timm"), folder_of("timm/resnet18.a1_in1k")
    photo, network = load_sample_image("flower.jpg"), timm.create_model(f"local-dir:{name}", pretrained=True).eval()
    transform = timm.data.create_transform(**timm.data.resolve_model_data_config(network))
    model = TimmModel(name, freeze_body=True, num_classes=1000).eval()
    found = model(torch.tensor(photo).permute(2, 0, 1)[None])
    torch.testing.assert_close(found, network(transform(Image.fromarray(photo))[None]), atol=0.05, rtol=0)

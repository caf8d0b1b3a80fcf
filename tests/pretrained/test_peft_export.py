"""Exported adapters, loaded by PEFT and Transformers alone."""

import json
from pathlib import Path

import peft
import pytest
import torch
import transformers as hf
from safetensors.torch import load_file

from plfed import algorithms as a
from plfed.data import FederatedDataModule
from plfed.export.adapters import export_adapters
from plfed.models import SplitModel, TransformersModel
from tests.pretrained.tiny import clients, fit, lora, own_peft, tokenized

TEXTS = ["good film", "the plot is very very dull", "a bad plot"]


def reloaded(name, folder, kind=hf.AutoModelForSequenceClassification):
    base = kind.from_pretrained(name, config=hf.AutoConfig.from_pretrained(folder.parent))
    return peft.PeftModel.from_pretrained(base, folder, strict_adapter_check="error")


def encoded(name):
    tokenizer = hf.AutoTokenizer.from_pretrained(name)
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    return dict(tokenizer(TEXTS, padding=True, return_tensors="pt"))


@pytest.mark.parametrize(
    ("kind", "options", "algorithm", "rank"),
    [
        ("bert", {"personal": "lora_b"}, a.FedPer, 2),
        ("bert", {"freeze_lora_a": True, "lora_targets": ["dense"]}, a.FedAvg, 2),
        ("bert", {"personal": "adapter", "lora_alpha": 3}, a.FedDPA, 4),
        ("bert", {}, a.FedExLoRA, None),
        ("gpt2", {}, a.FedExLoRA, None),
        ("llama", {"personal": "adapter"}, a.FedRep, 4),
    ],
)
def test_peft_gives_each_clients_logits(saved, kind, options, algorithm, rank):
    name, data = saved(kind), clients(num_classes=3)
    fitted = fit(lora(name, lr=0.03, **options), data, algorithm(), 3)
    for client, folder in export_adapters(fitted, "adapters").items():
        model = reloaded(name, folder)
        expected = fitted.predict(client, [(text,) for text in TEXTS])
        torch.testing.assert_close(model(**encoded(name)).logits, expected, atol=1e-4, rtol=0)
        assert all(value.any() for value in load_file(folder / "adapter_model.safetensors").values())
        assert rank in (None, model.peft_config["default"].r)


def test_a_language_models_adapter_holds_its_factors_alone(saved):
    name, model = saved("gpt2"), lora(saved("gpt2"))
    fitted = fit(model, clients(labelled=False), a.FedPer())
    folder = export_adapters(fitted, "adapters", ["b"])["b"]
    assert sum(t.numel() for t in load_file(folder / "adapter_model.safetensors").values()) == 2 * 2 * (16 + 48)
    model.load_state_dict(fitted.client_state_dict("b"))
    found = peft.AutoPeftModelForCausalLM.from_pretrained(folder)(**encoded(name)).logits
    torch.testing.assert_close(found, model.eval()(encoded(name)))


def test_a_pooler_that_the_base_lacks_is_trained_and_exported(saved):
    hf.BertForMaskedLM.from_pretrained(saved("bert")).save_pretrained("masked")
    hf.AutoTokenizer.from_pretrained(saved("bert")).save_pretrained("masked")
    fitted = fit(lora("masked"), clients(), a.FedPer())
    found = reloaded("masked", export_adapters(fitted, "adapters")["a"])(**encoded("masked")).logits
    torch.testing.assert_close(found, fitted.predict("a", [(text,) for text in TEXTS]))


def test_a_users_own_peft_model_and_a_new_client(saved):
    name = saved("bert")
    model, data = SplitModel(own_peft(name), ["*.lora_B", "*.classifier"]), tokenized(name)
    data.new_clients = ["b"]
    fitted = fit(model, data, a.FedPer())
    fitted.adapt(model, data, verbose=False)
    (folder,) = export_adapters(fitted, "adapters", new=True).values()
    model.load_state_dict(fitted.client_state_dict("b"))
    torch.testing.assert_close(reloaded(name, folder)(**encoded(name)).logits, model.eval()(encoded(name)))


def test_folders_are_safe_and_runs_are_not_mixed(saved):
    rows = clients().load_clients().train["a"]
    data = FederatedDataModule.from_clients(dict.fromkeys(["../up", "config.json", "plain"], rows))
    first, second = (fit(lora(saved("bert")), data, a.FedPer(), rounds) for rounds in (1, 2))
    export_adapters(first, "adapters", ["plain"])
    with pytest.raises(FileExistsError, match="other files"):
        export_adapters(first, "adapters", ["../up", "config.json"])
    export_adapters(first, "adapters")
    listed = json.loads(Path("adapters/adapters.json").read_text())["clients"]
    assert {path.parent.name for path in Path("adapters").glob("*/adapter_config.json")} == set(listed.values())
    assert len(listed) == 3
    with pytest.raises(FileExistsError, match="another run's export"):
        export_adapters(second, "adapters")
    export_adapters(second, "adapters", ["plain"], overwrite=True)
    assert [path.name for path in Path("adapters").iterdir() if path.is_dir()] == ["plain"]
    with pytest.raises(FileExistsError, match="not from an export"):
        export_adapters(second, saved("bert"), overwrite=True)


def test_a_model_without_adapters_is_refused(saved):
    fitted = fit(TransformersModel(saved("bert"), freeze_body=True), clients(), a.FedAvg(), 0)
    with pytest.raises(ValueError, match="this model has none"):
        export_adapters(fitted, "adapters")
    assert not Path("adapters").exists()

"""What cannot be loaded, or makes no sense, gets a message that names the fix."""

import json
import shutil
import sys
from pathlib import Path
from unittest.mock import Mock

import pytest

from plfed.algorithms import FedAvg, FedPer
from plfed.data import Digits
from plfed.models import TimmModel, TransformersModel
from tests.pretrained.tiny import clients, fit


@pytest.mark.parametrize(("library", "extra"), [("transformers", "transformers"), ("peft", "transformers")])
def test_a_missing_extra(saved, monkeypatch, library, extra):
    name = saved("bert")
    monkeypatch.setitem(sys.modules, library, None)
    with pytest.raises(ImportError, match=rf'needs the {library} library.*pip install "\.\[{extra}\]"'):
        TransformersModel(name, lora_rank=2)


def test_missing_timm(monkeypatch):
    monkeypatch.setitem(sys.modules, "timm", None)
    with pytest.raises(ImportError, match=r"\.\[timm\]"):
        TimmModel("resnet18")


@pytest.mark.parametrize("kind", [TransformersModel, TimmModel])
def test_a_model_that_is_not_at_hand_without_a_network(monkeypatch, kind):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    with pytest.raises(ValueError, match=r"Cannot load the model nobody/nothing: .*Without a network, give a folder"):
        kind("nobody/nothing", num_classes=2)


@pytest.mark.parametrize(("kind", "name"), [(TransformersModel, "nobody/nothing"), (TimmModel, "resnet26.bt_in1k")])
def test_a_hub_that_does_not_answer_is_asked_once(monkeypatch, tmp_path, kind, name):
    asked = Mock(side_effect=Exception("Name or service not known"))
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setattr("huggingface_hub.get_hf_file_metadata", asked)
    with pytest.raises(ValueError, match=r"Name or service not known\. Check the name .* Without a network"):
        kind(name)
    assert asked.call_count == 1


def test_folders_that_hold_no_whole_model(saved):
    with pytest.raises(FileNotFoundError, match="Give a model's folder"):
        TransformersModel("./absent")
    Path("empty").mkdir()
    with pytest.raises(FileNotFoundError, match=r"has no config\.json"):
        TransformersModel("empty")
    shutil.copytree(saved("bert"), "bare", ignore=shutil.ignore_patterns("tokenizer*"))
    with pytest.raises(ValueError, match="has no tokenizer"):
        fit(TransformersModel("bare"), clients(), FedAvg())
    Path("bare/model.safetensors").write_bytes(Path("bare/model.safetensors").read_bytes()[:3000])
    with pytest.raises(ValueError, match="Check that the folder holds the whole model"):
        TransformersModel("bare", num_classes=2)


def test_a_base_with_tensors_missing_is_not_filled_at_random(saved):
    config = Path(shutil.copytree(saved("bert"), "deeper"), "config.json")
    config.write_text(json.dumps(json.loads(config.read_text()) | {"num_hidden_layers": 3}))
    with pytest.raises(ValueError, match=r"lacks 16 tensors .* would be random"):
        TransformersModel("deeper", num_classes=2)


def test_a_models_own_code_is_not_run_unless_asked(monkeypatch):
    monkeypatch.setattr("transformers.dynamic_module_utils.HF_MODULES_CACHE", str(Path("modules").resolve()))
    monkeypatch.setattr(sys, "path", list(sys.path))
    Path("custom").mkdir()
    Path("custom/config.json").write_text(json.dumps({"model_type": "own", "auto_map": {"AutoConfig": "own.Own"}}))
    code = "import pathlib, transformers\npathlib.Path('ran').touch()\nclass Own(transformers.BertConfig): pass\n"
    Path("custom/own.py").write_text(code)
    with pytest.raises(ValueError, match="Read that code, and then set `trust_remote_code`"):
        TransformersModel("custom")
    assert not Path("ran").exists()
    TransformersModel("custom", trust_remote_code=True)
    assert Path("ran").exists()


@pytest.mark.parametrize(
    ("options", "complaint"),
    [
        ({"lora_rank": 2, "lora_targets": ["query", "valu"]}, r"'valu', which is no layer.*: dense, key, query, value"),
        ({"lora_rank": 2, "lora_targets": "classifier"}, "no layer of the body"),
        ({"personal": "lora_b"}, "Set `lora_rank`"),
        ({"lora_rank": 2, "personal": "all"}, "head, lora_b, adapter"),
        ({"max_length": 25}, "Give at most 24"),
        ({"task": "regression"}, "the data is for classification"),
        ({"task": "causal_lm"}, "no causal language model"),
    ],
)
def test_settings_that_cannot_work(saved, options, complaint):
    with pytest.raises(ValueError, match=complaint):
        fit(TransformersModel(saved("bert"), **options), clients(), FedAvg())


def test_data_of_the_wrong_kind(saved):
    with pytest.raises(ValueError, match="reads text, and the data has none"):
        fit(TransformersModel(saved("bert")), Digits(), FedAvg())
    with pytest.raises(ValueError, match="takes images"):
        fit(TransformersModel(saved("vit")), clients(), FedAvg())
    with pytest.raises(ValueError, match="has no tokens"):
        TransformersModel(saved("gpt2"), num_classes=2)(["good", " "])


def test_a_language_model_has_no_task_head_to_keep(saved):
    with pytest.raises(ValueError, match="keeps the head private, and the model has none"):
        fit(TransformersModel(saved("gpt2"), lora_rank=2, personal="head"), clients(labelled=False), FedPer())

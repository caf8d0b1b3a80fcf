"""The frozen base is held once, in its own type, and is neither sent nor stored."""

import json
import shutil
from pathlib import Path

import pytest
import torch
import transformers as hf
from safetensors.torch import load_file

from plfed import algorithms as a
from plfed.export import export_models
from plfed.models import SplitModel, TransformersModel
from plfed.utils.frozen_base import copy_module
from tests.pretrained.tiny import clients, fit, lora, own_peft, save_model, tokenized, trainer

# Two layers with adapters of rank 2 on two projections of 16 × 16, and a head for two classes.
FACTOR, HEAD = 2 * 2 * 2 * 16, 2 * 16 + 2


def floats(tensors):
    return sum(tensor.numel() for tensor in tensors.values() if tensor.is_floating_point())


@pytest.mark.parametrize(
    ("options", "algorithm", "sent"),
    [
        ({}, a.FedAvg, 2 * FACTOR + HEAD),
        ({"freeze_lora_a": True}, a.FedAvg, FACTOR + HEAD),
        ({"personal": "lora_b"}, a.FedPer, FACTOR),
        ({}, a.FedRep, 2 * FACTOR),
        ({"personal": "adapter"}, a.FedPer, 2 * FACTOR),
        ({"personal": "lora_b"}, a.Ditto, 2 * FACTOR + HEAD),
        ({"lora_rank": None, "freeze_body": True}, a.FedAvg, HEAD),
    ],
)
def test_only_what_is_shared_is_sent(saved, options, algorithm, sent):
    row = fit(lora(saved("bert"), **options), clients(), algorithm(), 1).history[0]
    assert (row["bytes_up"], row["bytes_down"]) == (2 * 4 * sent, 2 * 4 * sent)


def test_the_sizes_for_roberta_base(saved, monkeypatch):
    """The network has RoBERTa-base's widths and depth, and no memory."""

    def load(self, outputs):
        with torch.device("meta"):
            return hf.RobertaForSequenceClassification(hf.RobertaConfig()), ["classifier"]

    def count(**options):
        with torch.device("meta"):
            model = TransformersModel(name, lora_rank=8, num_classes=2, **options)
        head = sum(p.numel() for layer in model.parts()["head"] for p in layer.parameters())
        return sum(p.numel() for p in model.parameters() if p.requires_grad), head

    name = saved("bert")
    monkeypatch.setattr(TransformersModel, "_load", load)
    monkeypatch.setattr(TransformersModel, "device", torch.device("meta"))
    assert count() == (887_042, 592_130)
    assert count(freeze_lora_a=True)[0] == 739_586
    assert count(personal="lora_b") == (887_042, 887_042 - 147_456)


def test_checkpoints_and_exports_name_the_base_and_hold_none_of_it(saved):
    fitted = fit(lora(saved("bert")), clients(), a.FedPer(), run_dir="run")
    checkpoint = Path("run/checkpoints/round-000002")
    assert floats(load_file(checkpoint / "initial.safetensors")) == 2 * FACTOR + HEAD
    base = json.loads((checkpoint / "progress.json").read_text())["identity"]["base"]
    assert (base["name"], len(base["sha256"])) == (saved("bert"), 64)
    assert floats(load_file(export_models(fitted, "models")["a"])) == 2 * FACTOR + HEAD
    assert floats(load_file("models/shared/global.safetensors")) == 2 * FACTOR
    assert json.loads(Path("models/manifest.json").read_text())["base"] == base


@pytest.mark.parametrize("options", [{"freeze_lora_a": True}, {"personal": "adapter"}, {"lora_rank": None}])
def test_a_new_instance_loads_a_clients_state(saved, options):
    fitted = fit(lora(saved("bert"), **options), clients(), a.FedAvg())
    model = lora(saved("bert"), num_classes=2, **options).eval()
    model.load_state_dict(fitted.client_state_dict("a"))
    torch.testing.assert_close(model(["good film", "dull"]), fitted.predict("a", [("good film",), ("dull",)]))


@pytest.mark.parametrize("algorithm", [a.FedPer, a.FedExLoRA])
def test_a_run_resumes_on_a_base_that_has_moved_but_not_on_one_that_has_changed(algorithm):
    save_model("first", "bert", dropout=0.1)
    expected = fit(lora("first"), clients(), algorithm(), 2).client_state_dict("b")
    fit(lora("first"), clients(), algorithm(), 1, run_dir="run")
    shutil.move("first", "second")
    (resumed := trainer(2, run_dir="run")).fit(lora("second"), clients(), algorithm(), "last")
    torch.testing.assert_close(resumed.client_state_dict("b"), expected, rtol=0, atol=0)

    save_model("other", "bert", dropout=0.1, seed=1)
    with pytest.raises(ValueError, match=r"trained on the frozen base \S+second .* this model has \S+other"):
        trainer().load(lora("other"), clients(), algorithm(), "run")
    with pytest.raises(ValueError, match="trained on the frozen base"):
        resumed.adapt(lora("other"), clients((6, 6, 6)), verbose=False)


def test_every_client_runs_on_the_same_bfloat16_tensor(saved):
    model, seen = lora(saved("bert", dtype=torch.bfloat16), num_classes=2), set()
    layer = model.network.bert.encoder.layer[0].output.dense
    layer.register_forward_hook(lambda own, x, y: seen.add((own.weight.data_ptr(), own.weight.dtype, y.dtype)))
    fitted = fit(model, clients((4, 4, 4), new_clients=["c"]), a.FedPer())
    fitted.adapt(model, fitted.client_models().simulation.data, epochs=1, verbose=False)
    assert seen == {(layer.weight.data_ptr(), torch.bfloat16, torch.bfloat16)}
    state = fitted.client_state_dict("c")
    assert {tensor.dtype for tensor in state.values()} == {torch.float32}
    assert all(tensor.any() for tensor in state.values())


def test_a_copy_shares_the_base_alone(saved):
    model = lora(saved("bert"), num_classes=2)
    own, copied = model.state_dict(), copy_module(model).state_dict()
    assert {key for key in own if own[key].data_ptr() == copied[key].data_ptr()} == model.frozen_base.keys


@pytest.mark.parametrize(
    ("options", "algorithm", "drops"),
    [({}, a.FedAvg, True), ({}, a.FedRep, True), ({"lora_rank": None, "freeze_body": True}, a.FedAvg, False)],
)
def test_an_adapted_base_keeps_its_dropout(saved, options, algorithm, drops):
    model, seen = lora(saved("bert", dropout=0.5), num_classes=2, **options), set()

    def note(layer, inputs, output):
        if torch.is_grad_enabled() or not drops:
            seen.add(not torch.equal(inputs[0], output))

    model.network.bert.embeddings.dropout.register_forward_hook(note)
    fit(model, clients(), algorithm(), 1)
    assert seen == {drops}


@pytest.mark.parametrize("algorithm", [a.FedRep, a.FedDPA])
def test_activation_checkpointing_recomputes_and_changes_nothing(saved, algorithm):
    def run(checkpointing):
        name, calls = saved("gpt2", dropout=0.2), []
        torch.manual_seed(0)
        model = lora(name, personal="adapter", activation_checkpointing=checkpointing, num_classes=2)
        model.network.transformer.h[1].ln_1.register_forward_hook(lambda *_: calls.append(torch.is_grad_enabled()))
        return fit(model, clients((4, 4)), algorithm(), executor="loop").client_state_dict("a"), sum(calls)

    (plain, passes), (recomputed, more) = run(False), run(True)
    assert more == 2 * passes > 0
    torch.testing.assert_close(recomputed, plain, rtol=0, atol=0)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_users_own_peft_model(saved, dtype):
    name = saved("bert", dtype=dtype)
    fitted = fit(SplitModel(own_peft(name), ["*.lora_B", "*.classifier"]), tokenized(name), a.FedPer(), run_dir="run")
    assert fitted.history[0]["bytes_up"] == 2 * 4 * FACTOR
    assert not any("encoder" in key and "lora_" not in key for key in fitted.client_state_dict("a"))
    (again := trainer()).load(
        SplitModel(own_peft(name), ["*.lora_B", "*.classifier"]), tokenized(name), a.FedPer(), "run"
    )
    assert again.test(verbose=False) == fitted.test(verbose=False)
    SplitModel(own_peft(name)).load_state_dict(fitted.client_state_dict("a"))


def test_a_users_own_language_model_is_scored_by_perplexity(saved):
    name = saved("llama")
    model = SplitModel(own_peft(name, hf.AutoModelForCausalLM, "CAUSAL_LM"), "*.lora_B", lr=0.5)
    data = tokenized(name, labelled=False)
    before, after = (fit(model, data, a.FedPer(), n).test(verbose=False)["test/personal/perplexity"] for n in (0, 5))
    batch = data.collate_fn([row for rows in data.clients.test.values() for row in rows])
    assert before == pytest.approx(model.network.eval()(**batch).loss.exp().item(), rel=1e-5)
    assert after < before

"""What checkpoints bring with them: their type, revision, generation settings, limit and side of padding."""

import json
import random
from pathlib import Path

import pytest
import torch
import transformers as hf

from plfed.algorithms import FedAvg
from plfed.data import DataInfo, FederatedDataModule
from plfed.export import export_adapters
from plfed.models import TransformersModel
from plfed.runs.migration import Migration
from tests.pretrained.tiny import SIZES, WORDS, clients, fit, save_tokenizer


def stored(network, kind="gpt2"):
    network.save_pretrained("model")
    save_tokenizer("model", kind)
    return "model"


def test_adapters_on_a_float16_base_move_as_on_the_same_base_in_float32():
    torch.manual_seed(0)
    config = hf.GPT2Config(vocab_size=16, n_embd=16, n_layer=2, n_head=2, resid_pdrop=0, embd_pdrop=0, attn_pdrop=0)
    name, rng = stored(hf.GPT2LMHeadModel(config).half()), random.Random(0)
    data = FederatedDataModule.from_clients({"a": [" ".join(rng.choices(WORDS, k=64)) for _ in range(32)]})

    def moved(**options):
        state = fit(TransformersModel(name, lora_rank=2, **options), data, FedAvg(), 1).global_state_dict()
        return torch.cat([tensor.flatten() for key, tensor in state.items() if "lora_B" in key])

    exact = moved(dtype="float32")
    assert (moved() - exact).norm() < 0.05 * exact.norm()


def test_adapters_name_the_revision_of_their_base(saved):
    export_adapters(fit(TransformersModel(saved("bert"), lora_rank=2, revision="v7"), clients(), FedAvg(), 0), "out")
    assert json.loads(Path("out/a/adapter_config.json").read_text())["revision"] == "v7"
    assert json.loads(Path("out/adapters.json").read_text())["base"]["revision"] == "v7"


def test_the_likeliest_tokens_are_predicted_whatever_the_checkpoint_asks_for():
    torch.manual_seed(0)
    network = hf.GPT2LMHeadModel(hf.GPT2Config(vocab_size=16, n_embd=8, n_layer=1, n_head=2, eos_token_id=0)).eval()
    network.transformer.wpe.weight.data.zero_()
    ids = torch.tensor([[4, 5]])
    for _ in range(3):
        ids = torch.cat([ids, network(ids).logits[:, -1:].argmax(2)], 1)
    network.generation_config.update(repetition_penalty=5.0, no_repeat_ngram_size=1, num_beams=2)
    model = TransformersModel(stored(network), num_targets=0, max_new_tokens=3).eval()
    assert model.predict_step(["good great"])[0].tolist() == ids[0, 2:].tolist() == [5, 5, 5]


def test_a_model_without_a_limit_reads_whole_texts_and_classifies_each_as_if_alone():
    config = hf.XLNetConfig(vocab_size=16, d_model=8, n_layer=1, n_head=2, d_inner=8, initializer_range=0.5)
    model = TransformersModel(stored(hf.XLNetLMHeadModel(config)), num_classes=2).eval()
    torch.testing.assert_close(model(["good film"]), model(["good film", "a very bad plot"])[:1], atol=1e-4, rtol=0)
    assert model.split_batch([("good " * 600,), torch.zeros(1)])[0]["input_ids"].shape == (1, 600)
    Migration(1).attributes(model)
    model.build(DataInfo((), 2))
    with pytest.warns(UserWarning, match="more than 512 tokens"):
        model(["good " * 600])


def test_positions_that_no_token_can_take_do_not_count_towards_the_limit():
    config = hf.RobertaConfig(vocab_size=16, max_position_embeddings=18, **SIZES)
    with pytest.warns(UserWarning, match="more than 16 tokens"):
        TransformersModel(stored(hf.RobertaModel(config), "bert"), num_classes=2)(["good " * 30])

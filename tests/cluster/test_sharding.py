"""A frozen base that two ranks divide."""

import gc
import re
from contextlib import chdir
from pathlib import Path

import pytest
import torch
from torch.utils.data import DataLoader

from plfed import FederatedDataModule
from plfed.algorithms import FedPer, Local
from plfed.privacy import SamplePrivacy
from tests.cluster.forks import Job
from tests.runs.federation import assert_same

pytest.importorskip("peft")
import transformers as hf

from tests.pretrained import tiny

SHARDED = {"devices": 2, "ranks_per_client": 2, "shard": "base"}
TEXTS = [text for text, _ in tiny.reviews(14, 0)]
BATCHES = [list(range(8)), list(range(8, 13)), [13]]


def writer(recomputed=False):
    model = tiny.lora("llama", task="causal_lm", activation_checkpointing=recomputed)
    model.configure_optimizers = lambda: torch.optim.SGD([p for p in model.parameters() if p.requires_grad], 0.5)
    return model.double()


def written(rounds, recomputed=False, **options):
    data = FederatedDataModule.from_clients({"a": DataLoader(TEXTS, batch_sampler=BATCHES)})
    return tiny.fit(model := writer(recomputed), data, Local(), rounds, barebones=True, **options), model


def objects():
    return tiny.lora("bert"), tiny.clients((3, 5)), FedPer()


def classified(rounds=1, ckpt_path=None, **options):
    fitted = tiny.trainer(rounds, precision="64-true", **options)
    fitted.fit(*objects(), ckpt_path)
    found = {"models": {client: fitted.client_state_dict(client) for client in "ab"}}
    found["alone"] = fitted.predict("b", TEXTS)
    found["scores"], _ = fitted.test(verbose=False), fitted.predict("a", TEXTS)
    return found | {"after another": fitted.predict("b", TEXTS)}


def private(**options):
    return classified(1, privacy=SamplePrivacy(noise_multiplier=0.1, noise_seed=0), barebones=True, **options)


def status(name):
    return 1024 * int(re.search(rf"{name}:\s*(\d+)", Path("/proc/self/status").read_text())[1])


def peak_memory(**options):
    """How far loading the large model and a round on it raise the process's resident memory, at the most."""
    gc.collect()
    Path("/proc/self/clear_refs").write_text("5")  # It resets the peak.
    before = status("VmRSS")
    tiny.fit(tiny.lora("large"), tiny.clients([1], labelled=False), FedPer(), 1, barebones=True, **options)
    return status("VmHWM") - before


def warm_peak():
    written(1)
    return peak_memory()


def sharded():
    found = {recomputed: written(1, recomputed, **SHARDED)[0].client_state_dict("a") for recomputed in (False, True)}
    found |= {"classified": classified(run_dir="run", **SHARDED), "private": private(**SHARDED)}
    return found | {"peak": peak_memory(**SHARDED)}


@pytest.fixture(scope="module")
def launch(tmp_path_factory):
    with chdir(folder := tmp_path_factory.mktemp("sharded")):
        for kind in ("llama", "bert"):
            tiny.save_model(kind, kind)
        sizes = {"hidden_size": 512, "intermediate_size": 2048, "num_hidden_layers": 16, "num_attention_heads": 4}
        hf.LlamaForCausalLM(hf.LlamaConfig(vocab_size=16, **sizes)).save_pretrained("large")
        tiny.save_tokenizer("large", "llama")
        return folder, Job(sharded, size=2).results()


@pytest.fixture
def found(launch, monkeypatch):
    monkeypatch.chdir(launch[0])
    return launch[1]


def test_adapters_on_a_sharded_base_match_a_plain_loop(found):
    start, model = written(0)
    model.load_state_dict(start.client_state_dict("a"))
    optimizer, tokenizer = model.configure_optimizers(), model.tokenizer
    for rows in BATCHES:
        batch = tokenizer([TEXTS[row] for row in rows], padding=True, return_tensors="pt")
        logits, kept = model.network(**batch).logits[:, :-1], batch.attention_mask[:, 1:].bool()
        optimizer.zero_grad()
        torch.nn.functional.cross_entropy(logits[kept], batch.input_ids[:, 1:][kept]).backward()
        optimizer.step()
    expected = {key: model.state_dict()[key] for key in found[0][False]}
    assert_same([[own[False], own[True]] for own in found], [[expected] * 2] * 2, 1e-9)


def test_a_sharded_run_equals_one_process_and_resumes_on_one(found):
    assert_same([own["classified"] for own in found], [classified(barebones=True)] * 2, 1e-9)
    (opened := tiny.trainer(precision="64-true", **SHARDED | {"devices": 1})).load(*objects(), "run")
    assert_same(opened.test(verbose=False), found[0]["classified"]["scores"], 1e-9)
    with pytest.warns(UserWarning, match="ranks_per_client"):
        resumed = classified(2, "last", run_dir="run")
    assert_same(resumed, classified(2, barebones=True), 1e-9)


def test_scoring_one_client_leaves_nothing_for_the_next(found):
    assert_same(found[0]["classified"]["after another"], found[0]["classified"]["alone"])


def test_private_steps_on_a_sharded_base_equal_one_process(found):
    assert_same([own["private"] for own in found], [private()] * 2, 1e-9)


def test_each_rank_holds_about_half_of_the_base(found):
    (whole,) = Job(warm_peak).results()
    assert whole > Path("large/model.safetensors").stat().st_size
    assert max(own["peak"] for own in found) <= 0.6 * whole

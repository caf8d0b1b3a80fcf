"""TransformersModel on text, against Transformers and PEFT used by hand."""

import math

import peft
import pytest
import torch
import transformers as hf
from torch.nn import functional as F

from plfed.algorithms import FedAvg, FedPer, Local
from plfed.data import DataInfo, FederatedDataModule
from plfed.models import TransformersModel
from tests.pretrained.tiny import clients, fit, reviews

TEXTS = ["good film", "the plot is very very dull", "a bad plot"]


def language_model(name, **options):
    model = TransformersModel(name, lora_rank=2, **options)
    model.build(DataInfo((), num_targets=0))
    return model


@pytest.mark.parametrize("personal", ["lora_b", "adapter"])
def test_before_training_the_outputs_are_the_bases(saved, personal):
    name = saved("gpt2")
    ids = torch.tensor([[4, 12, 10, 7]])
    expected = hf.AutoModelForCausalLM.from_pretrained(name)(ids).logits
    assert torch.equal(language_model(name, personal=personal).eval()(ids), expected)


def test_one_client_trains_as_a_hand_written_peft_loop_does(saved):
    name, rows = saved("bert"), reviews(6, 0)
    model = TransformersModel(name, lora_rank=2, num_classes=2, lr=0.01, weight_decay=0.1).double()
    data = FederatedDataModule.from_clients({"a": rows}, batch_size=None)
    found = fit(model, data, Local(epochs=3), 1).client_state_dict("a")

    base = hf.AutoModelForSequenceClassification.from_pretrained(name)
    own = peft.get_peft_model(base, peft.LoraConfig(r=2, lora_alpha=4)).double().train()
    own.classifier.requires_grad_(True)
    own.load_state_dict(model.state_dict())
    texts, labels = zip(*rows, strict=True)
    batch = hf.AutoTokenizer.from_pretrained(name)(list(texts), padding=True, return_tensors="pt")
    optimizer = torch.optim.AdamW([p for p in own.parameters() if p.requires_grad], 0.01, weight_decay=0.1)
    for _ in range(3):
        optimizer.zero_grad()
        own(**batch, labels=torch.tensor(labels)).loss.backward()
        optimizer.step()
    expected = {key: value.detach() for key, value in own.named_parameters() if value.requires_grad}
    torch.testing.assert_close(found, expected, atol=1e-9, rtol=0)
    assert all(not torch.equal(value, model.state_dict()[key]) for key, value in found.items())


def test_a_batch_is_padded_to_its_own_longest_text(saved):
    model = TransformersModel(saved("bert"), lora_rank=2, num_classes=2)
    for texts, width in ((TEXTS, 8), (TEXTS[::2], 5)):
        inputs, _ = model.split_batch([tuple(texts), torch.zeros(len(texts))])
        assert inputs["input_ids"].shape == (len(texts), width)


@pytest.mark.parametrize("kind", ["bert", "gpt2", "llama"])
def test_padding_changes_no_logit(saved, kind):
    model = TransformersModel(saved(kind), lora_rank=2, num_classes=3).eval()
    torch.testing.assert_close(model(TEXTS), torch.cat([model([text]) for text in TEXTS]))


def test_pairs_are_tokenized_as_pairs(saved):
    model = TransformersModel(saved("bert"), lora_rank=2, num_classes=2)
    data = FederatedDataModule.from_clients({"a": [(("good film", "bad"), 0), (("a", "the plot is"), 1)]})
    inputs, _ = model.split_batch(torch.utils.data.default_collate(data.load_clients().train["a"]))
    assert inputs["input_ids"].tolist() == [[2, 4, 12, 3, 7, 3, 0], [2, 11, 3, 10, 13, 14, 3]]
    assert inputs["token_type_ids"].tolist() == [[0, 0, 0, 0, 1, 1, 0], [0, 0, 0, 1, 1, 1, 1]]
    assert math.isfinite(fit(model, data, FedAvg(), 1).history[0]["train/loss"])


@pytest.mark.parametrize(("kind", "start"), [("gpt2", []), ("llama", [2])])
def test_prompts_and_padding_are_not_learnt_but_the_end_token_is(saved, kind, start):
    inputs, labels = language_model(saved(kind)).split_batch([("the film is", ""), ("good", "bad plot")])
    masked = [-100] * len(start)
    assert inputs["input_ids"].tolist() == [[*start, 10, 12, 14, 4, 0], [*start, 7, 13, 0, 0, 0]]
    assert inputs["attention_mask"][:, len(start) :].tolist() == [[1, 1, 1, 1, 1], [1, 1, 0, 0, 0]]
    assert labels.tolist() == [[*masked, -100, -100, -100, 4, 0], [*masked, 7, 13, -100, -100, -100]]


def test_a_long_prompt_loses_its_start_and_says_so(saved):
    model = language_model(saved("llama"), max_length=6)
    with pytest.warns(UserWarning, match="more than 6 tokens are cut"):
        inputs, labels = model.split_batch([("the a film plot is very",), ("good",)])
    assert (inputs["input_ids"].tolist(), labels.tolist()) == ([[2, 13, 14, 15, 4, 0]], [[-100] * 4 + [4, 0]])


def test_a_long_text_is_cut_at_what_the_model_can_read(saved):
    model = TransformersModel(saved("bert"), lora_rank=2, num_classes=2)
    with pytest.warns(UserWarning, match="more than 24 tokens are cut"):
        assert model(["good " * 40]).shape == (1, 2)


def test_the_training_loss_is_transformers_own(saved):
    model = language_model(saved("gpt2")).eval()
    batch = [("the film is", "a"), ("very good", "bad plot")]
    inputs, labels = model.split_batch(batch)
    torch.testing.assert_close(model.training_step(batch, 0), model.network(**inputs, labels=labels).loss)
    assert model.training_step(["good"], 0) == 0


@pytest.mark.parametrize("eval_batch_size", [2, 128])
def test_perplexity_is_weighted_by_tokens(saved, eval_batch_size, monkeypatch):
    monkeypatch.setattr("plfed.models.interop.SCORED_AT_ONCE", 16)
    name, data = saved("gpt2"), clients(labelled=False, eval_batch_size=eval_batch_size)
    scores = fit(TransformersModel(name, lora_rank=2), data, FedPer(), 0).test(verbose=False)
    base, tokenizer = hf.AutoModelForCausalLM.from_pretrained(name), hf.AutoTokenizer.from_pretrained(name)

    def loss(texts):
        rows = [torch.tensor(tokenizer(text)["input_ids"]) for text in texts]
        return torch.cat([F.cross_entropy(base(r[None]).logits[0, :-1], r[1:], reduction="none") for r in rows]).mean()

    a, b = data.clients.test.values()
    assert scores["test/personal/loss"] == pytest.approx(loss(a + b).item(), rel=1e-5)
    assert scores["test/personal/perplexity"] == pytest.approx(loss(a + b).exp().item(), rel=1e-5)
    assert scores["test/personal/perplexity_worst10"] == pytest.approx(max(loss(a), loss(b)).exp().item(), rel=1e-5)


def test_a_language_model_continues_each_prompt_as_if_it_were_alone(saved):
    name = saved("gpt2")
    model = language_model(name, max_new_tokens=3).eval()
    base, tokenizer = hf.AutoModelForCausalLM.from_pretrained(name), hf.AutoTokenizer.from_pretrained(name)
    for text, found in zip(TEXTS, model.predict_step([tuple(TEXTS)]).tolist(), strict=True):
        ids = tokenizer(text)["input_ids"]
        for _ in range(3):
            ids.append(ids[-1] and int(base(torch.tensor([ids])).logits[0, -1].argmax()))
        assert found == ids[-3:]


def test_regression_learns_amounts(saved):
    rows = [(text, 3.0 * label) for text, label in reviews(16, 0)]
    data = FederatedDataModule.from_clients({"a": rows}, test={"a": rows}, batch_size=8)
    model = TransformersModel(saved("bert"), lora_rank=4, lr=0.02)
    assert fit(model, data, FedAvg(epochs=30), 1).test(verbose=False)["test/personal/rmse"] < 0.5


def test_texts_that_are_tokenized_already_give_the_same_run(saved):
    name, raw = saved("bert"), clients()
    tokenizer = hf.AutoTokenizer.from_pretrained(name)
    train = {c: [dict(tokenizer(text), labels=y) for text, y in rows] for c, rows in raw.load_clients().train.items()}
    data = FederatedDataModule.from_clients(train, batch_size=4, collate_fn=hf.DataCollatorWithPadding(tokenizer))
    first, second = (fit(TransformersModel(name, lora_rank=2), own, FedAvg()) for own in (raw, data))
    torch.testing.assert_close(first.global_state_dict(), second.global_state_dict())

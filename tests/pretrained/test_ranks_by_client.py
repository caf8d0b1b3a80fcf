"""Adapters of a different rank at each client, and FlexLoRA against its formula."""

import peft
import pytest
import torch
import transformers as hf
from torch import nn
from torch.nn import functional as F

from plfed import algorithms as a
from plfed.algorithms.flexlora import leading_directions
from plfed.export import export_adapters, export_models, load_export
from plfed.models import ModelGroup, SplitModel
from plfed.testing.outcome import outcome_of, require_same
from tests.pretrained.test_algorithms import A, B, adapted, regression
from tests.pretrained.tiny import clients, fit, lora


def test_the_mean_of_two_diagonals_at_rank_one():
    v, u = leading_directions(torch.eye(2), torch.tensor([[4.0, 0], [0, 2]]) / 2, 1)
    torch.testing.assert_close(u.T @ v, torch.tensor([[2.0, 0], [0, 0]]))


@pytest.mark.parametrize("ranks", [(1, 2), (2, 4)])
def test_flexlora_against_a_plain_loop(ranks):
    def network(rank, scale):
        torch.manual_seed(2)
        return adapted(nn.Linear(5, 3), rank, scale)

    settings, sizes, data = [(ranks[0], 3), (ranks[1], 0.5), (ranks[0], 3)], (4, 9, 6), regression(5, 3, (4, 9, 6))
    members = [SplitModel(network(*own), "*.lora_B", regression=True) for own in settings[:2]]
    trainer = fit(ModelGroup(members), data, a.FlexLoRA(steps=2), 3)
    networks = [network(*own) for own in settings]
    for _ in range(3):
        mean = 0
        for own, (_, s), size, dataset in zip(networks, settings, sizes, data.clients.train.values(), strict=True):
            for _ in range(2):
                own.zero_grad()
                F.mse_loss(own(dataset[:][0].double()), dataset[:][1].double()).backward()
                torch.optim.SGD(own.parameters(), lr=0.05).step()
            mean += size / sum(sizes) * s * own.state_dict()[B] @ own.state_dict()[A]
        u, sigma, v = torch.linalg.svd(mean, full_matrices=False)
        for own, (r, s) in zip(networks, settings, strict=True):
            own.state_dict()[A].zero_()[:3], own.state_dict()[B].zero_()[:, :3] = v[:r], (u * sigma)[:, :r] / s
    for client, own in enumerate(networks):
        found, expected = trainer.client_state_dict(str(client)), own.state_dict()
        torch.testing.assert_close(found[B] @ found[A], expected[B] @ expected[A], rtol=0, atol=1e-9)
    assert trainer.history[0]["bytes_up"] == 8 * (5 + 3) * sum(rank for rank, _ in settings)


def test_ranks_by_client_resume_and_export(saved, tmp_path):
    name, ranks = saved("bert"), {"a": 1, "b": 4, "c": 1}
    data = clients((8, 12, 6))
    trainer = fit(lora(name, lora_rank=ranks), data, a.FlexLoRA())
    fit(lora(name, lora_rank=ranks), data, a.FlexLoRA(), 1, run_dir=tmp_path / "run")
    resumed = type(trainer)(2, accelerator="cpu", enable_progress_bar=False, run_dir=tmp_path / "run")
    resumed.fit(lora(name, lora_rank=ranks), data, a.FlexLoRA(), "last")
    require_same(outcome_of(resumed), outcome_of(trainer), 0, "{}")
    assert "test/member_rank4/accuracy" in trainer.test(verbose=False)
    export_models(trainer, tmp_path / "plain")
    for client, folder in export_adapters(trainer, tmp_path / "peft").items():
        texts = [text for text, _ in data.clients.test[client]]
        expected = trainer.predict(client, data.clients.test[client])
        network = peft.PeftModel.from_pretrained(hf.AutoModelForSequenceClassification.from_pretrained(name), folder)
        assert network.peft_config["default"].r == ranks[client]
        tokens = hf.AutoTokenizer.from_pretrained(name)(texts, padding=True, return_tensors="pt")
        torch.testing.assert_close(network.eval()(**tokens).logits, expected)
        torch.testing.assert_close(load_export(tmp_path / "plain").outputs(client, data.clients.test[client]), expected)


@pytest.mark.parametrize(
    ("options", "algorithm", "reason"),
    [
        ({"lora_rank": {"a": 1}}, a.FlexLoRA, "`lora_rank` lacks the client 'b'"),
        ({"lora_rank": {"a": 1, "b": 2}}, a.FedAvg, "FedAvg needs one model for all"),
        ({"lora_rank": {"a": 1, "b": 2}}, a.FedPer, r"lora_A.default.weight` is a param \[1, \d+\] in member rank1"),
        ({"freeze_lora_a": True}, a.FlexLoRA, "train both factors"),
    ],
)
def test_refusals(options, algorithm, reason, saved):
    with pytest.raises(ValueError, match=reason):
        fit(lora(saved("bert"), **options), clients(), algorithm())

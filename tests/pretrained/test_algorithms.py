"""The federated LoRA methods, against their formulas."""

import copy
from functools import partial

import peft
import pytest
import torch
import transformers as hf
from torch import nn
from torch.nn import functional as F
from torch.utils.data import TensorDataset

from plfed import algorithms as a
from plfed.data import FederatedDataModule
from plfed.models import SplitModel, TransformersModel
from plfed.testing import Conformance, check_ranks
from tests.pretrained.tiny import clients, fit

A, B, W = (f"base_model.model.0.{end}.weight" for end in ("lora_A.default", "lora_B.default", "base_layer"))
close = partial(torch.testing.assert_close, atol=1e-12, rtol=0)
sgd = partial(torch.optim.SGD, lr=0.1)


def adapted(layer, rank=1, scale=1, **options):
    torch.manual_seed(0)
    config = peft.LoraConfig(r=rank, lora_alpha=scale * rank, target_modules=["0"], **options)
    return peft.get_peft_model(nn.Sequential(layer), config).double()


def regression(inputs, outputs, sizes):
    torch.manual_seed(1)
    sets = {str(k): TensorDataset(torch.randn(n, inputs), torch.randn(n, outputs)) for k, n in enumerate(sizes)}
    return FederatedDataModule.from_clients(sets, batch_size=None)


class Sends(a.ClientCallback):
    """Client k sends the k-th of the given factors."""

    def __init__(self, bs, as_):
        self.factors = {B: bs, A: as_}

    def local_update(self, cohort, message):
        w = cohort.model(message["model"])
        for name, values in self.factors.items():
            w.named()[name][:] = values[[int(client) for client in cohort.ids]]
        return {"model": w.select("*.lora_*")}


def aggregated(algorithm, layer, bs, as_, sizes=None, scale=1, **options):
    """The change of W, and B̄ Ā."""
    network = adapted(layer, bs.shape[2], scale, **options)
    algorithm.callback = Sends(bs.double(), as_.double())
    data = regression(as_.shape[2], bs.shape[1], sizes or [2] * len(bs))
    state = fit(SplitModel(network, "*.lora_B", regression=True), data, algorithm, 1).client_state_dict("0")
    return state[W] - network.state_dict()[W], state[B] @ state[A]


def test_the_residual_of_two_unit_vectors():
    units = torch.eye(2)
    residual, product = aggregated(a.FedExLoRA(), nn.Linear(2, 2), units[:, :, None], units[:, None])
    close(product, torch.full((2, 2), 0.25).double())
    close(residual, torch.tensor([[0.25, -0.25], [-0.25, 0.25]]).double())


def test_opposite_factors_cancel_under_fedit_but_not_under_fedex():
    b, a_ = torch.randn(3, 2).double(), torch.randn(2, 4).double()
    factors = nn.Linear(4, 3), torch.stack([b, -b]), torch.stack([a_, -a_])
    close(sum(aggregated(a.FedAvg(), *copy.deepcopy(factors))), 0 * b @ a_)
    close(sum(aggregated(a.FedExLoRA(), *factors)), b @ a_)


@pytest.mark.parametrize("weighting", ["uniform", "samples"])
@pytest.mark.parametrize("transposed", [False, True])
def test_fedex_gives_the_mean_of_the_merged_weights(weighting, transposed):
    bs, as_, sizes = torch.randn(3, 7, 2).double(), torch.randn(3, 2, 9).double(), [1, 2, 5]
    layer = hf.pytorch_utils.Conv1D(7, 9) if transposed else nn.Linear(9, 7)
    algorithm = a.FedExLoRA(weighting=weighting)
    residual, product = aggregated(algorithm, layer, bs, as_, sizes, 3, fan_in_fan_out=transposed)
    p = torch.tensor(sizes if weighting == "samples" else [1, 1, 1]).double()
    close((residual.T if transposed else residual) + 3 * product, 3 * (p[:, None, None] * bs @ as_).sum(0) / p.sum())
    assert torch.linalg.matrix_rank(residual, atol=1e-9) == (3 - 1) * 2


def test_the_residual_vanishes_for_one_client_and_for_a_common_a():
    bs, as_ = torch.randn(2, 3, 2), torch.randn(1, 2, 4)
    for factors in ((bs[:1], as_), (bs, as_.expand(2, 2, 4))):
        close(aggregated(a.FedExLoRA(), nn.Linear(4, 3), *factors)[0], torch.zeros(3, 4).double())


def descend(loss, tensors, steps=2, optimizer=sgd):
    own = [tensor.clone().requires_grad_() for tensor in tensors]
    stepper = optimizer(own)
    for _ in range(steps):
        stepper.zero_grad()
        loss(*own).backward()
        stepper.step()
    return [tensor.detach() for tensor in own]


def test_clients_train_on_the_moved_weights():
    network, data = adapted(nn.Linear(4, 3, bias=False), 2, 2), regression(4, 3, [5, 6])
    model = SplitModel(network, "*.lora_B", regression=True, lr=0.1)
    found = fit(model, data, a.FedExLoRA(steps=2), 3).client_state_dict("1")
    w, b, a_ = (network.state_dict()[name] for name in (W, B, A))
    for _ in range(3):
        trained = []
        for x, y in (own.tensors for own in data.clients.train.values()):
            trained.append(descend(lambda b, a_: F.mse_loss(x.double() @ (w + 2 * b @ a_).T, y.double()), [b, a_]))  # noqa: B023
        b, a_ = (sum(own) / 2 for own in zip(*trained, strict=True))
        w = w + 2 * (sum(b_k @ a_k for b_k, a_k in trained) / 2 - b @ a_)
    close(found, {W: w, B: b, A: a_})


def two_adapters(network, targets, rank=2):
    configs = [peft.LoraConfig(r=rank, lora_alpha=rank, target_modules=targets) for _ in range(2)]
    network = peft.get_peft_model(network, configs[0])
    network.add_adapter("own", configs[1])
    network.base_model.set_adapter(["default", "own"])
    return network


@pytest.mark.parametrize("executor", ["loop", "auto"])
def test_feddpa_against_its_two_steps_written_out(executor):
    alpha, adam = 0.3, partial(torch.optim.Adam, lr=0.05)
    network, data = two_adapters(nn.Sequential(nn.Linear(4, 3, bias=False)), ["0"]).double(), regression(4, 3, [5, 6])
    model = SplitModel(network, "*.own", regression=True)
    model.configure_optimizers = lambda: adam([p for p in model.parameters() if p.requires_grad])
    fitted = fit(model, data, a.FedDPA(alpha, steps=2), 3, executor=executor)

    start, own_b, own_a = network.state_dict(), B.replace("default", "own"), A.replace("default", "own")
    w, shared, personal = start[W], [start[B], start[A]], [[start[own_b], start[own_a]]] * 2

    def loss(k, weight, share, b, a_):
        x, y = data.clients.train[str(k)].tensors
        return F.mse_loss(x.double() @ (weight + share * b @ a_).T, y.double())

    for round_ in range(3):
        for k in range(2 if round_ else 0):
            mixed = partial(loss, k, w + (1 - alpha) * shared[0] @ shared[1], alpha)
            personal[k] = descend(mixed, personal[k], optimizer=adam)
        uploads = [descend(partial(loss, k, w, 1), shared, optimizer=adam) for k in range(2)]
        shared = [sum(own) / 2 for own in zip(*uploads, strict=True)]
    for k, (b, a_) in enumerate(personal):
        state = fitted.client_state_dict(str(k))
        close(state[B] @ state[A], (1 - alpha) * shared[0] @ shared[1])
        close(state[own_b] @ state[own_a], alpha * b @ a_)


@pytest.mark.parametrize("alpha", [0.2, 1])
def test_feddpas_shared_adapter_follows_uniform_fedit(saved, alpha):
    def run(algorithm, personal, rounds=3):
        model = TransformersModel(saved("bert"), lora_rank=2, personal=personal, lr=0.01)
        return fit(model, clients(), algorithm, rounds, precision="64-true")

    dual = run(a.FedDPA(alpha), "adapter")
    close(dual.global_state_dict(), run(a.FedAvg(reducer=a.Mean("uniform")), "head").global_state_dict())
    first, second = (dual.client_state_dict(client)["base_model.model.classifier.weight"] for client in "ab")
    assert not torch.equal(first, second)
    untrained = run(a.FedDPA(alpha), "adapter", 1)
    own = untrained.client_state_dict("a")
    close({key: own[key] for key in untrained.global_state_dict()}, untrained.global_state_dict())


def classifier(batch_norm):
    layers = nn.Sequential(nn.Linear(49, 20), nn.Tanh(), nn.Linear(20, 20), *[nn.BatchNorm1d(20)] * batch_norm)
    network = two_adapters(layers.append(nn.Linear(20, 5, bias=False)), ["0", "2"])
    for layer in layers[3:]:
        layer.requires_grad_(True)
    return SplitModel(network, ["*.own", f"base_model.model.{len(layers) - 1}"])


@pytest.mark.parametrize("check", ["executors", "batch_norm", "unequal_clients", "resume", "scoring", "precision"])
@pytest.mark.parametrize("algorithm", [a.FedExLoRA, a.FedDPA])
def test_conformance(algorithm, check):
    getattr(Conformance(algorithm, classifier), f"check_{check}")()


def test_two_ranks_equal_one():
    check_ranks([Conformance(algorithm, classifier) for algorithm in (a.FedExLoRA, a.FedDPA)], timeout=300)


def test_traffic():
    """An adapter has 2 (49 + 20) + 2 (20 + 20) = 218 values, the task head 100, and the adapted layers 1,380."""
    Conformance(a.FedDPA, classifier).check_traffic(5 * 4 * 318, 5 * 4 * 318)
    Conformance(a.FedExLoRA, classifier).check_traffic(5 * 4 * 536, 5 * 4 * (536 + 1380))


@pytest.mark.parametrize(
    ("algorithm", "options", "complaint"),
    [
        (a.FedExLoRA, {}, "needs a model with LoRA"),
        (a.FedExLoRA, {"lora_rank": 2, "dtype": "bfloat16"}, "would round away"),
        (a.FedDPA, {"lora_rank": 2, "personal": "lora_b"}, "`personal` to adapter"),
        (a.FedBABU, {"lora_rank": 2, "personal": "lora_b"}, "A would never move"),
        (a.FedProto, {"lora_rank": 2, "personal": "lora_b"}, "not one tensor with a row a sample"),
        (a.FedPer, {"lora_rank": 2, "personal": "lora_b", "freeze_lora_a": True}, "nothing to share"),
    ],
)
def test_what_cannot_work_is_refused(saved, algorithm, options, complaint):
    with pytest.raises(ValueError, match=complaint):
        fit(TransformersModel(saved("bert"), **options), clients(), algorithm())


def test_fedex_refuses_dora():
    model = SplitModel(adapted(nn.Linear(4, 3), use_dora=True), "*.lora_B", regression=True)
    with pytest.raises(ValueError, match="Do without DoRA"):
        fit(model, regression(4, 3, [2]), a.FedExLoRA())

"""Sites that share no object with the server, and hear from it in bytes alone, give the simulation's result."""

import pytest
import torch
from torch import nn
from torch.utils.data import TensorDataset

from plfed import FederatedDataModule, FederatedTrainer, algorithms, models
from plfed.backends.remote import RemoteBackend, from_bytes, respond, to_bytes
from plfed.compression import TopK
from plfed.core.packing import pack
from plfed.server.server import Server
from plfed.site.preparation import build_model, prepare_data
from plfed.site.site import Site
from tests.algorithms.catalogue import ALGORITHMS, AROUND
from tests.engine.support import Net, assert_close, datasets, normed

SITES, ROUNDS = (("c0", "c1"), ("c2",), ("c3", "c4")), 3
SIMULATED = {algorithms.FedGH: "head_grad", algorithms.Pooled: "fit_pooled"}


class Scheduled(Net):
    def configure_optimizers(self):
        optimizer = torch.optim.SGD(self.parameters(), lr=0.05)
        return [optimizer], [torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.8)]


def model_for(kind):
    torch.manual_seed(0)
    if kind is algorithms.LinearFedRep:
        return models.Linear(rank=2, bias=False, input_shape=[4], num_targets=1, lr=0.02)
    model = Scheduled(normed() if kind in (algorithms.FedBN, algorithms.FedAvg) else nn.Linear(4, 6))
    return models.GaussianModel(model, 2, 6, 3) if kind is algorithms.FedCR else AROUND.get(kind, lambda m: m)(model)


def data_for(kind, clients):
    own = {client: dataset for client, dataset in datasets((9, 14, 8, 21, 11)).items() if client in clients}
    if kind is algorithms.LinearFedRep:
        own = {client: TensorDataset(x := dataset.tensors[0], x[:, :1]) for client, dataset in own.items()}
    return FederatedDataModule.from_clients(own, batch_size=5)


class FarSite:
    def __init__(self, kind, clients, trainer):
        module, data, self.algorithm = model_for(kind), data_for(kind, clients), kind()
        prepare_data(data, 0, trainer.ranks)
        build_model(module, data, 0)
        self.site = Site(module, data, data.clients, self.algorithm, trainer._options, trainer.ranks)

    def send(self, message):
        self.answer = respond(self.site, self.algorithm, bytes(message))

    def receive(self):
        return bytes(self.answer)

    def models(self, server, aggregator):
        site, clients = self.site, [server.ids.index(client) for client in self.site.ids]

        def personalize(visit):
            sent = aggregator.message(server) | aggregator.scoring_message(server, [clients[m] for m in visit.members])
            return site.callback.personalize(visit.cohort, from_bytes(to_bytes(sent), site.model.layout.whole))

        with site.model.attached():
            found = list(site.visits.each(range(len(clients)), None, personalize))
        return {client: weights[row].named() for visit, weights in found for row, client in enumerate(visit.cohort.ids)}


def apart(kind, trainer):
    sites, algorithm, history = [FarSite(kind, clients, trainer) for clients in SITES], kind(), []
    server = Server(algorithm, RemoteBackend(sites, algorithm), trainer._options)
    while len(history) < ROUNDS:
        history.append(server.run_round(history))
    return server, history, {c: own for site in sites for c, own in site.models(server, algorithm.aggregator).items()}


def trainer_of(**options):
    return FederatedTrainer(ROUNDS, accelerator="cpu", precision="64-true", barebones=True, **options)


CASES = [(kind, {}) for kind in ALGORITHMS if kind not in SIMULATED] + [
    (algorithms.FedAvg, {"participation": 0.4, "compression": TopK(0.3), "keep_optimizer_state": True}),
    (algorithms.FedAMP, {"dropout_rate": 0.2}),
]


@pytest.mark.parametrize(("kind", "options"), CASES, ids=lambda own: getattr(own, "__name__", None) or "+".join(own))
def test_far_sites_give_the_simulations_result(kind, options):
    (trainer := trainer_of(**options)).fit(model_for(kind), data_for(kind, sum(SITES, ())), kind())
    server, history, found = apart(kind, trainer)
    assert_close(pack(server.state, ""), pack(trainer._simulation.server.state, ""), 1e-9)
    for row, expected in zip(history, trainer.history, strict=True):
        assert row == pytest.approx({name: expected[name] for name in row}, abs=1e-9)
    for client, expected in trainer.client_state_dicts():
        assert_close(found[client], {name: expected[name] for name in found[client]}, 1e-9)


@pytest.mark.parametrize("kind", SIMULATED)
def test_what_needs_a_module_on_the_server_is_refused(kind):
    with pytest.raises(ValueError, match=f"{kind.__name__} uses `server.{SIMULATED[kind]}`"):
        apart(kind, trainer_of())

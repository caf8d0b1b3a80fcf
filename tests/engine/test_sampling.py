import pytest

from plfed import FederatedTrainer
from plfed.algorithms import FedAvg, ProxSkip
from tests.algorithms.quadratics import watched
from tests.engine.support import Net, assert_close, federation, fit, models


def test_a_number_of_clients_a_round_is_the_same_as_their_share():
    rounds = watched(algorithm := FedAvg())
    counted = fit(Net(), federation(), algorithm, 4, clients_per_round=2)
    assert [len(clients) for clients in rounds] == [2] * 4
    shared = fit(counted._simulation.model.module, federation(), FedAvg(), 4, participation=0.4)
    assert_close(models(counted), models(shared), 0)


def test_a_number_of_clients_that_cannot_work_is_refused():
    with pytest.raises(ValueError, match="Both `participation` and `clients_per_round`"):
        FederatedTrainer(participation=0.5, clients_per_round=2)
    with pytest.raises(ValueError, match="`clients_per_round` is 0"):
        FederatedTrainer(clients_per_round=0)
    with pytest.raises(ValueError, match="`clients_per_round` is 6, but there are 5 clients"):
        fit(Net(), federation(), FedAvg(), clients_per_round=6)
    with pytest.raises(ValueError, match="every client takes part"):
        fit(Net(), federation(), ProxSkip(), clients_per_round=4)

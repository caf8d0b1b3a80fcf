"""With nothing set but the rounds, every algorithm learns with each ready model that fits the data.

A model departs from its defaults only where the algorithm refuses them, as FedBN does a model without normalisation.
"""

import numpy as np
import pytest

from plfed import FederatedTrainer
from plfed import algorithms as a
from plfed.callbacks import Callback
from plfed.data import Digits, Shards, Table
from plfed.models import CNN, MLP, GaussianModel, Linear
from tests.algorithms.catalogue import ALGORITHMS, AROUND

WRAPPERS = AROUND | {a.FedCR: GaussianModel}
SHARE_A_BODY = (a.FedPer, a.FedRep, a.FedBABU, a.FedPAC, a.FENDA, a.LinearFedRep)
REGRESSORS = [kind for kind in ALGORITHMS if "classes" not in kind().callback.needs and kind is not a.FedCR]
SIZES = {CNN: {"channels": [8], "hidden": []}}  # At its default size, a CNN takes minutes.
DIGITS = Digits(Shards(num_clients=5, classes_per_client=6), val_fraction=0.1)


def pairs(kinds, models):
    refused = [(a.FedBN, Linear), (a.LinearFedRep, MLP)]
    return [(kind, model) for kind in kinds for model in models if (kind, model) not in refused]


def make(model, kind):
    if kind is a.FedBN:
        return model(batch_norm=True, **SIZES.get(model, {}))
    made = model(**SIZES.get(model, {}))
    if model is Linear and kind in SHARE_A_BODY:
        made = Linear(rank=8, bias=kind is not a.LinearFedRep)
    return WRAPPERS[kind](made) if kind in WRAPPERS else made


class UntilLearnt(Callback):
    def on_round_end(self, trainer, metrics):
        trainer.should_stop = metrics["val/personal/accuracy"] > 0.6


@pytest.mark.parametrize(
    ("kind", "model"), pairs([k for k in ALGORITHMS if k is not a.LinearFedRep], [Linear, MLP, CNN])
)
def test_the_digits(kind, model):
    """Knowing a client's classes is worth about 20%."""
    trainer = FederatedTrainer(40, barebones=True, check_val_every_n_rounds=1, callbacks=UntilLearnt())
    trainer.fit(make(model, kind), DIGITS, kind())
    assert trainer.test(verbose=False)["test/personal/accuracy"] > 0.5


@pytest.fixture(scope="module")
def pumps(tmp_path_factory):
    """Fourteen sensors measure one shaking, which two of the pumps have five and twelve times as strongly."""
    random, pump = np.random.default_rng(0), np.repeat(np.arange(5), 80)
    shaking, load = random.lognormal(0, 0.4, 400) * np.array([1, 12, 1, 5, 1])[pump], random.normal(size=400)
    sensors = shaking[:, None] * random.lognormal(0, 0.1, (400, 14))
    power = 10 * random.lognormal(load / 2 + random.normal(0, 0.1, 5)[pump], 0.1) + shaking / 2
    path, header = (
        tmp_path_factory.mktemp("pumps") / "pumps.csv",
        ",".join(["pump", "load", *"abcdefghijklmn", "power"]),
    )
    np.savetxt(path, np.column_stack([pump, load, sensors, power]), "%.5g", ",", header=header, comments="")
    return Table(path, label_column="power", client_column="pump"), power.std()


@pytest.mark.parametrize(("kind", "model"), pairs(REGRESSORS, [Linear, MLP]))
def test_a_skewed_table_with_outlying_clients(kind, model, pumps):
    """The model explains over half of the variance. PFedMe and PFedMac take a hundred gradients a round."""
    trainer = FederatedTrainer(3 if kind in (a.PFedMe, a.PFedMac) else 16, barebones=True)
    trainer.fit(make(model, kind), pumps[0], kind())
    assert trainer.test(verbose=False)["test/personal/rmse"] < 0.7 * pumps[1]

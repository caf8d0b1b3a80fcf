"""Under Local, R rounds give each client the weights and logged scores of Lightning's own trainer after R epochs."""

import pytest
import torch

from plfed import FederatedTrainer
from plfed.algorithms import FedAvg, Local
from tests.lightning import corpus, stateful
from tests.lightning.oracle import assert_as_in_lightning, by_plfed, federation, make

pytestmark = [pytest.mark.filterwarnings("ignore"), pytest.mark.usefixtures("in_float64")]
STATEFUL = corpus.modules_in(stateful)
CORPUS = corpus.modules_in(corpus) + STATEFUL


def test_the_corpus_is_large():
    assert len(CORPUS) >= 50


@pytest.mark.parametrize("kind", CORPUS)
def test_a_module_trains_and_logs_as_in_lightning(kind):
    assert_as_in_lightning(by_plfed(kind, executor="loop"), kind)
    assert_as_in_lightning(by_plfed(kind, executor="auto", resumed=True), kind)


@pytest.mark.parametrize("kind", [corpus.Plain, corpus.OneCycle])
def test_the_trainers_clipping_is_lightnings(kind):
    assert_as_in_lightning(by_plfed(kind, gradient_clip_val=0.1), kind, gradient_clip_val=0.1)


@pytest.mark.parametrize("kind", [corpus.Plain, corpus.OneCycle, corpus.OptimizerHook, corpus.AnnealsByStep])
def test_gradients_accumulate_as_in_lightning_with_a_ragged_last_batch(kind):
    assert_as_in_lightning(by_plfed(kind, accumulate_grad_batches=3, resumed=True), kind, accumulate_grad_batches=3)


@pytest.mark.parametrize(("seed", "kind"), list(enumerate(STATEFUL, 1)))
def test_one_clients_data_reaches_no_other(seed, kind):
    """The module serves both runs, so it must also be left as it was."""
    module, changed, found = make(kind), "abc"[seed % 3], []
    for data in (federation(kind), federation(kind, **{changed: seed})):
        trainer = FederatedTrainer(3, seed=seed, accelerator="cpu", barebones=True)
        trainer.fit(module, data, Local())
        found.append(dict(trainer.client_state_dicts()))
    first, second = (models.pop(changed) for models in found)
    assert any(not torch.equal(first[key], second[key]) for key in first)
    torch.testing.assert_close(*found, rtol=0, atol=0)


@pytest.mark.parametrize("kind", STATEFUL)
def test_the_given_module_is_left_as_it_was(kind):
    def contents(module):
        attributes = {key: repr(value) for key, value in vars(module).items() if not key.startswith("_")}
        tensors = [(own.tolist(), own.requires_grad, own.grad) for own in (*module.parameters(), *module.buffers())]
        return attributes, tensors, [layer.training for layer in module.modules()]

    before = contents(module := make(kind))
    FederatedTrainer(2, accelerator="cpu", barebones=True).fit(module, federation(kind), FedAvg())
    assert contents(module) == before

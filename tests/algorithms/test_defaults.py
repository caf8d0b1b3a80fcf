"""Default arguments learn, and the shipped configs are valid."""

import os
import re
from pathlib import Path

import pytest
import yaml

from plfed import algorithms as a
from plfed.cli import main
from plfed.data import Digits, Shards
from plfed.models import MLP, GaussianModel
from tests.algorithms.catalogue import ALGORITHMS, AROUND
from tests.algorithms.quadratics import fit

ROOT = Path(__file__).parents[2]
CONFIGS = sorted((ROOT / "configs/fashion_mnist").glob("*.yaml"))
CLASSIFIERS = [kind for kind in ALGORITHMS if kind is not a.LinearFedRep]
DIGITS = Digits(Shards(num_clients=10, classes_per_client=5))


@pytest.mark.filterwarnings("ignore:The model has no normalisation", "ignore:PFedMac's outer step")
@pytest.mark.parametrize("kind", CLASSIFIERS)
def test_default_arguments_learn_the_digits(kind):
    """A client holds five classes, so knowing which is worth about 20%."""
    model = GaussianModel(MLP([32]), width=16) if kind is a.FedCR else MLP([32])
    model = AROUND[kind](model) if kind in AROUND else model
    rounds = {a.PFedMe: 2, a.PFedMac: 1, a.PFedHN: 4, a.FedEM: 12, a.FedRep: 2, a.L2SGD: 12, a.ProxSkip: 25}.get(
        kind, 6
    )
    assert fit(kind(), rounds, model, DIGITS).test(verbose=False)["test/personal/accuracy"] > 0.6


def test_each_algorithm_has_a_config():
    named = [yaml.safe_load(path.read_text())["algorithm"]["class_path"] for path in CONFIGS]
    assert sorted(named) == sorted(kind.__name__ for kind in CLASSIFIERS)


@pytest.mark.parametrize("path", CONFIGS, ids=lambda path: path.stem)
def test_a_configs_algorithm_takes_its_arguments_and_its_participation(path):
    config = yaml.safe_load(path.read_text())
    algorithm = getattr(a, config["algorithm"]["class_path"])(**config["algorithm"]["init_args"])
    assert config["trainer"]["participation"] == (1 if algorithm.aggregator.needs_everyone else 0.1)


@pytest.mark.skipif("PLFED_FASHION_MNIST" not in os.environ, reason="Fashion-MNIST is not at hand")
def test_a_config_learns_fashion_mnist():
    root = os.environ["PLFED_FASHION_MNIST"]
    cli = main(
        [
            "fit",
            "--config",
            "fashion_mnist/fedbabu.yaml",
            "--data.root",
            root,
            "--trainer.max_rounds",
            5,
            "--trainer.check_val_every_n_rounds",
            "null",
        ]
    )
    assert cli.scores["test/personal/accuracy"] > 0.85


def test_the_linear_config_recovers_the_representation():
    history = main(["fit", "--config", ROOT / "configs/fedrep/linear.yaml"]).trainer.history
    assert history[-1]["principal_angle_distance"] < 0.01 < history[0]["principal_angle_distance"]


def test_the_pages_yaml_runs():
    Path("page.yaml").write_text(re.search(r"```yaml\n(.*?)```", (ROOT / "docs/algorithms.md").read_text(), re.S)[1])
    cli = main(["fit", "--config", "page.yaml", "--trainer.max_rounds", 1])
    assert isinstance(cli.algorithm.aggregator.reducer, a.TrimmedMean)
    assert "dropped_clients" in cli.trainer.history[0]

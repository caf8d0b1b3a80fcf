"""The shipped configs are valid."""

import os
import re
from pathlib import Path

import pytest
import yaml

from plfed import algorithms as a
from plfed.cli import main
from tests.algorithms.catalogue import ALGORITHMS

ROOT = Path(__file__).parents[2]
CONFIGS = sorted((ROOT / "configs/fashion_mnist").glob("*.yaml"))
CLASSIFIERS = [kind for kind in ALGORITHMS if kind is not a.LinearFedRep]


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

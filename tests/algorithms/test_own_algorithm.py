"""The guide's example, used in each of the ways that the guide shows."""

import re
import runpy
from pathlib import Path

import numpy as np
from scipy.special import softmax

from plfed.algorithms import FedProto
from plfed.cli import main
from plfed.testing import check_algorithm
from tests.algorithms.plain import predictions, run
from tests.algorithms.quadratics import assert_close, descend, fit, personal

DOCS = Path(__file__).parents[2] / "docs"
EXAMPLE = DOCS / "examples/own_algorithm.py"
SECOND = DOCS / "examples/own_fedproto.py"


def test_it_follows_its_formula():
    v = np.zeros((3, 2))
    for _ in range(3):
        anchors = softmax(-((v[:, None] - v) ** 2).sum(2), axis=1) @ v
        v = descend(v, 2, pull=0.5, anchor=anchors)
    assert_close(personal(fit(runpy.run_path(EXAMPLE)["Neighbours"](0.5, steps=2), 3)), v, 1e-12)


def test_it_conforms():
    check_algorithm(runpy.run_path(EXAMPLE)["Neighbours"], traffic=(22_000, 22_000), ranks=False)


def test_it_runs_as_a_script():
    trainer = runpy.run_path(EXAMPLE, run_name="__main__")["trainer"]
    assert trainer.test(verbose=False)["test/personal/accuracy"] > 0.9


def test_it_runs_from_the_command_line(monkeypatch):
    monkeypatch.syspath_prepend(EXAMPLE.parent)
    cli = main(["fit", "--algorithm", "own_algorithm.Neighbours", "--algorithm.mu", 0.5, "--trainer.max_rounds", 2])
    assert cli.algorithm.callback.mu == 0.5
    assert cli.trainer.history[1]["train/loss"] < cli.trainer.history[0]["train/loss"]


def test_the_second_example_is_fedproto_and_conforms():
    prototypes = runpy.run_path(SECOND)["Prototypes"]
    own, built_in = (predictions(run(kind(0.7)), "a").detach() for kind in (prototypes, FedProto))
    assert_close(own.numpy(), built_in.numpy())
    check_algorithm(prototypes, ranks=False)


def test_the_guide_shows_the_examples_as_they_are():
    shown = re.findall(r"\n\n\n((?:class |@).*?)```", (DOCS / "your-own-algorithm.md").read_text(), re.DOTALL)
    assert len(shown) == 2
    assert all(code in EXAMPLE.read_text() + SECOND.read_text() for code in shown)

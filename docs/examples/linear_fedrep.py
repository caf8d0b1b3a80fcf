"""Redraws Figures 1, 3, 4 and 7 of the FedRep paper (Collins et al., 2021), and prints their final values.

python docs/examples/linear_fedrep.py --figures 1 3 4 7 --seeds 3 --output figures/
"""

import argparse
import logging
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
from matplotlib.figure import Figure

from plfed import FederatedTrainer
from plfed.algorithms import FedAvg, LinearFedRep
from plfed.data import SyntheticLinear
from plfed.models import Linear

HEAD_STEPS = {"FedRep": None, "10GD-GD": 10, "GD-GD": 1}
COLOURS = {"FedRep": "C0", "10GD-GD": "C2", "GD-GD": "C1", "FedAvg": "C3", "Local": "C7"}


@contextmanager
def train(method, seed, rounds, participation=0.1, **sizes):
    """A fitted trainer, with its model and data. Every step uses all of a client's samples."""
    data = SyntheticLinear(rank=2, batch_size=None, **sizes)
    if method == "FedAvg":  # The mean squared error lacks linear FedRep's factor of 1/2, so this is the same step.
        model, algorithm = Linear(bias=False, lr=0.05), FedAvg(steps=1)
    else:
        model, algorithm = Linear(rank=2, bias=False, lr=0.1), LinearFedRep(HEAD_STEPS[method], init="projected")
    with TemporaryDirectory() as folder:
        options = {"accelerator": "cpu", "enable_checkpointing": False, "enable_progress_bar": False}
        trainer = FederatedTrainer(rounds, participation, seed, run_dir=folder, **options)
        trainer.fit(model, data, algorithm)
        yield trainer, model, data


def local_error(clients, samples=None):
    """The test error of clients that each solve their own least-squares problem, with the shortest solution."""
    errors = []
    for client, own in clients.train.items():
        (x, y), (test_x, test_y) = own[:samples], clients.test[client][:]
        errors.append((test_x @ x.pinverse() @ y - test_y).square().mean().item())
    return np.mean(errors)


def errors_by_samples(seed, rounds):
    """Figure 1: d = 20 and n = 100."""
    sizes, errors = [5, 10, 20], {"Local": [], "FedAvg": [], "FedRep": []}
    for size in sizes:
        for method in ("FedAvg", "FedRep"):
            with train(method, seed, rounds, num_features=20, train_samples=size) as (trainer, _, data):
                errors[method].append(trainer.test(verbose=False)["test/personal/loss"])
        errors["Local"].append(local_error(data.clients))
    return {"d = 20, n = 100": {method: (sizes, values) for method, values in errors.items()}}


def errors_of_newcomers(seed, rounds):
    """Figure 4: 100 clients train on 10 samples each, and 100 others join afterwards."""
    sizes, errors = [1, 2, 5, 10, 20], {}
    new = SyntheticLinear(num_clients=200, num_features=20, train_samples=20, batch_size=None, new_clients=100)
    for method in ("FedAvg", "FedRep"):
        sizes_of_data = {"num_clients": 200, "new_clients": 100, "num_features": 20, "train_samples": 10}
        with train(method, seed, rounds, **sizes_of_data) as (trainer, model, _):
            scores = [trainer.adapt(model, new, samples=size, verbose=False) for size in sizes]
            errors[method] = [score["new/personal/loss"] for score in scores]
    errors = {"Local": [local_error(new.newcomers, size) for size in sizes], **errors}
    return {"d = 20, n = 100, m = 10": {method: (sizes, values) for method, values in errors.items()}}


def curve(column, method, seed, rounds, **settings):
    with train(method, seed, rounds, **settings) as (trainer, _, _):
        return [row["round"] for row in trainer.history], [row[column] for row in trainer.history]


def distances(seed, rounds):
    """Figure 3: d = 10 and m = 5."""
    return {
        f"n = {n}": {
            method: curve("principal_angle_distance", method, seed, rounds, num_clients=n, train_samples=5)
            for method in HEAD_STEPS
        }
        for n in (10, 100, 1000)
    }


def losses(seed, rounds):
    """Figure 7: d = 10, and every client in every round."""
    return {
        f"n = {n}, m = {m}": {
            method: curve("train/loss", method, seed, rounds, participation=1.0, num_clients=n, train_samples=m)
            for method in ("FedRep", "GD-GD")
        }
        for m in (5, 10)
        for n in (5, 10, 50, 100, 500)
    }


FIGURES = {  # The experiment, its rounds and its axes.
    1: (errors_by_samples, 500, "Samples a client", "Test error"),
    3: (distances, 200, "Round", "Principal-angle distance"),
    4: (errors_of_newcomers, 500, "Samples of a new client", "Test error"),
    7: (losses, 200, "Round", "Training loss"),
}


def draw(runs, x_label, y_label):
    """A panel for each setting: the median over seeds, in a band from the lowest to the highest."""
    columns = min(len(runs[0]), 5)
    rows = len(runs[0]) // columns
    figure = Figure((2.6 + 1.7 * columns, 1 + 2 * rows), layout="constrained")
    panels = figure.subplots(rows, columns, sharex=True, sharey=True, squeeze=False).ravel()
    for panel, (title, methods) in zip(panels, runs[0].items(), strict=True):
        for method, (x, _) in methods.items():
            low, median, high = np.quantile([run[title][method][1] for run in runs], [0, 0.5, 1], axis=0)
            points = len(x) <= 5
            panel.semilogy(x, median, "o-" if points else "-", color=COLOURS[method], label=method)
            panel.fill_between(x, low, high, color=COLOURS[method], alpha=0.15, linewidth=0)
            if points:
                panel.set_xticks(x)
            print(f"{title}, {method}:", *(f"{value:.2g}" for value in (median if points else median[-1:])))
        panel.set_title(title, fontsize=10)
    panels[0].legend(frameon=False)
    figure.supxlabel(x_label, fontsize=10)
    figure.supylabel(y_label, fontsize=10)
    return figure


def main(args=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--figures", type=int, nargs="+", choices=FIGURES, default=list(FIGURES))
    parser.add_argument("--seeds", type=int, default=3, help="how many seeds to run, from 0")
    parser.add_argument("--rounds", type=int, help="rounds in place of each figure's own")
    parser.add_argument("--output", type=Path, default=Path("figures"))
    options = parser.parse_args(args)
    options.output.mkdir(parents=True, exist_ok=True)
    for number in options.figures:
        print(f"Figure {number}")
        experiment, rounds, *labels = FIGURES[number]
        runs = [experiment(seed, options.rounds or rounds) for seed in range(options.seeds)]
        draw(runs, *labels).savefig(options.output / f"fedrep-figure-{number}.png", dpi=100)


if __name__ == "__main__":
    logging.getLogger("plfed").setLevel(logging.WARNING)
    main()

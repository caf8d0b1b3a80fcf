"""Each algorithm's accuracy on the default digits, and the time of its round against FedAvg's.

python tests/benchmarks/algorithms.py [--rounds 30] [--model MLP] [NAME ...]
"""

import argparse
import logging
from tempfile import TemporaryDirectory

from plfed import FederatedTrainer, algorithms, models
from plfed.data import Digits

# The passes over a client's training data that a round needs, with or without gradients. A pass that runs the head
# alone is not counted. pFedHN's 50 steps are seven epochs of these clients.
PASSES = {
    **dict.fromkeys(["FedAvg", "FedRoD", "FedAMP", "KNNPer", "CFL", "FedNova", "FedLC", "GPFL"], 1),
    **dict.fromkeys(["FedProto", "FedGH", "QFedAvg", "FedCP", "FENDA"], 2),
    **{"FedALA": 1.8, "FedFomo": 2.2, "MOON": 3, "FedPAC": 4, "FML": 4, "IFCA": 5, "FedEM": 6, "PFedHN": 7},
}


def measure(name, model, rounds):
    """The test accuracy, and the seconds of the fastest round after the second, which other jobs disturb least."""
    module = getattr(models, model)()
    if hasattr(models, f"{name}Model"):
        module = getattr(models, f"{name}Model")(module)
    with TemporaryDirectory() as folder:
        trainer = FederatedTrainer(rounds, run_dir=folder, enable_checkpointing=False, enable_progress_bar=False)
        trainer.fit(module, Digits(), getattr(algorithms, name)())
        accuracy = trainer.test(verbose=False)["test/personal/accuracy"]
    return accuracy, min(row["seconds"] for row in trainer.history[2:])


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", default=list(PASSES)[1:])
    parser.add_argument("--rounds", type=int, default=30)
    parser.add_argument("--model", default="MLP")
    options = parser.parse_args()
    logging.getLogger("plfed").setLevel(logging.ERROR)
    print("| Algorithm | Accuracy (%) | Round (ms) | Passes | A pass, in FedAvg's rounds |\n|---|---|---|---|---|")
    for name in ["FedAvg", *options.names]:
        accuracy, seconds = measure(name, options.model, options.rounds)
        if name == "FedAvg":
            baseline = seconds
        ratio = seconds / baseline / PASSES[name]
        print(f"| {name} | {100 * accuracy:.1f} | {1000 * seconds:.0f} | {PASSES[name]} | {ratio:.1f} |")

"""Makes heart.csv from the UCI heart disease files, and runs FLamby's setting on it.

    python hospitals.py table FOLDER    # FOLDER holds processed.{cleveland,hungarian,switzerland,va}.data
    python hospitals.py flamby

The data is by Janosi, Steinbrunn, Pfisterer and Detrano, 1988 (CC BY 4.0). The choice of features, the split and the
setting are those of FLamby's Fed-Heart-Disease.
"""

import sys
from pathlib import Path

import pandas as pd
import torch
from sklearn.model_selection import train_test_split
from torch import nn
from torch.utils.data import TensorDataset

from plfed import ClientModule, FederatedDataModule
from plfed.algorithms import FedAvg, Local, Pooled
from plfed.study import compare

FEATURES = ["age", "sex", "cp", "trestbps", "chol", "fbs", "restecg", "thalach", "exang", "oldpeak"]


def write_table(folder):
    """The patients who have all ten features, with about a third of each hospital's marked for testing."""
    tables = []
    for hospital in ("cleveland", "hungarian", "switzerland", "va"):
        path = Path(folder, f"processed.{hospital}.data")
        rows = pd.read_csv(path, names=[*FEATURES, "disease"], usecols=[*range(10), 13], na_values="?").dropna()
        rows = rows.assign(hospital=hospital, disease=(rows.disease > 0).astype(int), split="train")
        strata = rows.disease if rows.disease.value_counts().min() > 2 else None
        tested = train_test_split(rows.index, train_size=0.66, random_state=43, stratify=strata)[1]
        rows.loc[tested, "split"] = "test"
        tables.append(rows[["hospital", *FEATURES, "disease", "split"]])
    pd.concat(tables).to_csv("heart.csv", index=False, float_format="%g")


class Logistic(ClientModule):
    def __init__(self, optimizer):
        super().__init__()
        self.body, self.head, self.kind = nn.Identity(), nn.Linear(13, 1), optimizer

    def loss(self, output, target):
        return nn.functional.binary_cross_entropy_with_logits(output[:, 0], target.float())

    def configure_optimizers(self):
        return self.kind(self.parameters(), lr=0.001)


def standardised_by_hospital():
    table = pd.read_csv("heart.csv")
    inputs = pd.get_dummies(table[FEATURES], columns=["cp", "restecg"], drop_first=True).astype("float32")
    splits = {"train": {}, "test": {}}
    for (hospital, split), rows in table.groupby(["hospital", "split"]):
        training = inputs[(table.hospital == hospital) & (table.split == "train")]
        scaled = (inputs.loc[rows.index] - training.mean()) / (training.std() + 1e-9)
        splits[split][hospital] = TensorDataset(torch.tensor(scaled.to_numpy()), torch.tensor(rows.disease.to_numpy()))
    return FederatedDataModule.from_clients(**splits, batch_size=4)


def run_flamby():
    data, shared = standardised_by_hospital(), {"seeds": range(5), "keep_optimizer_state": True}
    adam, sgd = (lambda: Logistic(torch.optim.Adam)), (lambda: Logistic(torch.optim.SGD))
    print(compare(adam, data, [Local(), Pooled()], output="flamby/baselines", max_rounds=50, **shared))
    print(compare(sgd, data, [FedAvg(steps=100)], output="flamby/fedavg", max_rounds=15, **shared))


if __name__ == "__main__":
    write_table(sys.argv[2]) if sys.argv[1] == "table" else run_flamby()

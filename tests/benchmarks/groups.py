"""The CPU seconds of a group of three members, against three runs of a third of the clients each.

python tests/benchmarks/groups.py
"""

import statistics
import time

from plfed import FederatedDataModule, FederatedTrainer
from plfed.algorithms import FedProto, LGFedAvg
from plfed.data import Digits, Shards
from plfed.data.clients import only
from plfed.models import MLP, ModelGroup

HIDDEN = ([64], [128, 64], [256, 128, 64])


def seconds(model, digits, ids, kind):
    splits = vars(only(digits.clients, ids)).values()
    data, start = (
        FederatedDataModule.from_clients(*splits, transform=digits.transform, num_classes=10),
        time.process_time(),
    )
    FederatedTrainer(20, barebones=True).fit(model, data, kind())
    return time.process_time() - start


if __name__ == "__main__":
    (digits := Digits(Shards(num_clients=30), val_fraction=0.1)).setup()
    ids = list(digits.clients.train)
    for kind in (LGFedAvg, FedProto):
        group, apart = [], []
        for _ in range(4):  # The first warms up.
            group.append(seconds(ModelGroup(list(map(MLP, HIDDEN))), digits, ids, kind))
            apart.append(sum(seconds(MLP(hidden), digits, ids[i::3], kind) for i, hidden in enumerate(HIDDEN)))
        one, three = statistics.median(group[1:]), statistics.median(apart[1:])
        print(f"{kind.__name__}: {one:.2f} s as a group, {three:.2f} s apart, a ratio of {one / three:.2f}")

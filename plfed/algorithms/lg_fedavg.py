"""LG-FedAvg: a private body and a shared head."""

from plfed.algorithms.fedper import FedPer


class LGFedAvg(FedPer):
    """FedPer with the roles swapped: the lower layers stay with each client, and the server averages the head.

    Liang et al., "Think Locally, Act Globally", 2020. It starts from the initial weights, as the FedRep paper runs it,
    not from a FedAvg solution.

    Args:
        epochs: Local epochs a round (default 1).
        steps: Local steps a round, in place of epochs.
        reducer: Combines the updates (default: the mean, weighted by samples).
        server_optimizer: Applies the combined update with a torch optimizer.
    """

    alike = ("head",)
    _shared, _private = "head", "body"

"""ProxSkip: corrected local steps, with communication by a coin."""

import torch

from plfed.algorithms.api import Aggregator, Algorithm, ClientCallback, Cohort, Server, State, Uploads, Weights, Work
from plfed.utils.checks import check_range


class ProxSkipClient(ClientCallback):
    tasks = ("local_update", "synchronize")
    plain_steps = True

    def initial_state(self, model: Weights) -> State:
        return {"iterate": model, "control": torch.zeros_like(model.params)}

    def local_update(self, cohort: Cohort, message: State) -> State:
        w, h = cohort.state["iterate"], cohort.state["control"]
        cohort.fit(w, cohort.batches(Work(steps=message["steps"])), correction=lambda _, batch: -h[batch.rows])
        return {"model": w}

    def synchronize(self, cohort: Cohort, message: State) -> None:
        w, h, mean = cohort.state["iterate"], cohort.state["control"], message["model"]
        h += torch.where(cohort.lr > 0, message["p"] / cohort.lr * (mean - w), 0)
        w.load(mean)


class ProxSkipServer(Aggregator):
    needs_everyone = True

    def __init__(self, p: float | None) -> None:
        self.p = None if p is None else check_range("p", p, 0, 1, "(]")

    def chance(self, server: Server) -> float:
        return self.p or 1 / server.epoch_steps

    def run_round(self, server: Server) -> None:
        steps = int(server.random("coin").geometric(self.chance(server)))
        self.aggregate(server, server.exchange(self.select(server), {"steps": steps}))

    def aggregate(self, server: Server, uploads: Uploads) -> None:
        server.state["model"] = uploads.mean("model")
        server.exchange(uploads.clients, self.message(server) | {"p": self.chance(server)}, task="synchronize")


class ProxSkip(Algorithm):
    """All clients step with a control h_k, and after each step communicate with probability p::

        ŵ_k = w_k − η [g_k(w_k) − h_k]
        with probability p:  w_k ← mean(ŵ_j),  h_k ← h_k + (p/η)(w_k − ŵ_k);  otherwise  w_k ← ŵ_k

    A round is the steps up to one communication, 1/p on average. Mishchenko et al., "ProxSkip: Yes! Local Gradient
    Steps Provably Lead to Communication Acceleration! Finally!", 2022, where this form is called Scaffnew.

    Args:
        p: The probability of communicating; 1 is gradient descent on the mean loss. The default gives an epoch of
            steps a round, on average.
    """

    def __init__(self, p: float | None = None) -> None:
        super().__init__(ProxSkipClient(), ProxSkipServer(p))

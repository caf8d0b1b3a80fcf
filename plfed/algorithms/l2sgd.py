"""L2SGD: local steps and steps towards the mean, chosen by a coin."""

from torch import Tensor

from plfed.algorithms.api import Aggregator, Algorithm, Cohort, Server, State, Uploads, Weights, Work
from plfed.algorithms.local import LocalClient
from plfed.utils.checks import check_range


class L2SGDClient(LocalClient):
    tasks = ("local_update", "mix")
    plain_steps = True

    def __init__(self, lam: float) -> None:
        self.lam = lam

    def local_update(self, cohort: Cohort, message: State) -> State:
        return {"model": cohort.fit(cohort.state["model"], cohort.batches(Work(steps=message["steps"])))}

    def mix(self, cohort: Cohort, message: State) -> None:
        v = cohort.state["model"]
        v += (1 - (1 - mixing_weight(cohort.lr, self.lam, message["p"])) ** message["times"]) * (message["model"] - v)

    def adapt(self, cohort: Cohort, message: State, work: Work | None) -> Weights:
        mean, batches = message["model"], cohort.batches(work or Work(epochs=10))
        return cohort.fit(cohort.model(mean), batches, correction=lambda v, _: self.lam * (v - mean))


def mixing_weight(lr: Tensor, lam: float, p: float) -> Tensor:
    omega = lr * lam * (1 - p) / p
    if (largest := float(omega.max())) > 1 + 1e-6:
        raise ValueError(
            f"L2SGD's mixing weight, lr · lam · (1 − p) / p, is {largest:g}; above 1 it overshoots the mean. "
            "Lower `lam` or the learning rate, or raise `p`."
        )
    return omega


class L2SGDServer(Aggregator):
    needs_everyone = True

    def __init__(self, lam: float, p: float | None) -> None:
        self.lam, self.p = lam, None if p is None else check_range("p", p, 0, 1, "()")

    def chance(self, server: Server) -> float:
        """The default is no lower than keeps ω at 1."""
        pull = float(server.lr.max()) * self.lam
        return self.p or max(1 / max(server.epoch_steps, 2), pull / (1 + pull))

    def initial_state(self, server: Server) -> State:
        mixing_weight(server.lr, self.lam, self.chance(server))
        return super().initial_state(server)

    def run_round(self, server: Server) -> None:
        steps = int(server.random("local").geometric(self.chance(server)))
        self.aggregate(server, server.exchange(self.select(server), {"steps": steps}))

    def aggregate(self, server: Server, uploads: Uploads) -> None:
        server.state["model"] = uploads.mean("model")
        p = self.chance(server)
        times = int(server.random("mixing").geometric(1 - p))
        server.exchange(uploads.clients, self.message(server) | {"times": times, "p": p}, task="mix")


class L2SGD(Algorithm):
    """Minimises the mean of f_k(v_k) + (λ/2) ‖v_k − v̄‖². One coin decides each step for all clients::

        with probability 1 − p:  v_k ← v_k − η g_k(v_k)
        with probability p:      v_k ← (1 − ω) v_k + ω v̄,   ω = η λ (1 − p) / p

    η is the effective local step. A round is a run of local steps and the run of mixing steps after it, which costs
    one communication as mixing leaves v̄ unchanged. Hanzely and Richtárik, "Federated Learning of a Mixture of Global
    and Local Models", 2020.

    Args:
        lam: The penalty λ; 0 is Local.
        p: The probability of a mixing step. The default gives an epoch of local steps a round, on average.
    """

    reveals = ("personal",)

    def __init__(self, lam: float = 0.1, p: float | None = None) -> None:
        super().__init__(L2SGDClient(check_range("lam", lam)), L2SGDServer(lam, p))

"""APFL: each client uses a mixture of its own model and the global one."""

import torch
from torch import Tensor

from plfed.algorithms.api import Aggregator, Algorithm, Amount, Batch, Cohort, Server, State, Uploads, Weights, Work
from plfed.algorithms.averaging import Averaging, ServerOptimizer
from plfed.algorithms.local import LocalClient
from plfed.algorithms.reducers import Mean, Reducer
from plfed.utils.checks import check_positive, check_range


class APFLClient(LocalClient):
    privacy_levels = ("client", "sample")
    plain_steps = True

    def __init__(self, work: Work, alpha: float, adaptive: bool) -> None:
        self.work, self.alpha, self.adaptive = work, check_range("alpha", alpha, 0, 1, "[]"), adaptive

    def initial_state(self, model: Weights) -> State:
        return {"model": model, "alpha": model.params.new_tensor([self.alpha])}

    def step(self, cohort: Cohort, batch: Batch, w: Weights, lr: Tensor | float) -> None:
        """One step of v and α for the clients of ``batch``, whose global weights are ``w``."""
        v, alpha = cohort.state["model"][batch.rows], cohort.state["alpha"][batch.rows]
        gap = v - w
        mixture = Weights(v.part, w.params + alpha * gap, v.buffers)  # The pass updates v's own buffers.
        gradient = cohort.grad(mixture, batch)
        v -= lr * alpha * gradient
        if self.adaptive:
            alpha.sub_((lr * gap * gradient).sum(1, keepdim=True)).clamp_(0, 1)

    def local_update(self, cohort: Cohort, message: State) -> State:
        local = cohort.model(message["model"])
        for batch in cohort.batches(self.work):
            w = local[batch.rows]
            self.step(cohort, batch, w, cohort.lr)
            w -= cohort.lr * cohort.grad(w, batch)
        return {"model": local}

    def personalize(self, cohort: Cohort, message: State) -> Weights:
        v = cohort.state["model"]
        return v + (1 - cohort.state["alpha"]) * (message["model"] - v)

    def adapt(self, cohort: Cohort, message: State, work: Work | None) -> Weights:
        cohort.state["model"] = cohort.model(message["model"])
        for batch in cohort.batches(work or Work(epochs=10)):
            self.step(cohort, batch, message["model"], cohort.lr)
        return self.personalize(cohort, message)


def total_weight(a: float, steps: int) -> float:
    """p_1 + ... + p_steps, where p_t = (t + a)²."""
    return steps * a**2 + a * steps * (steps + 1) + steps * (steps + 1) * (2 * steps + 1) / 6


class ConvexAPFLClient(APFLClient):
    """Step t, from 0, has the size 16 / (μ (t + a)), and the iterate after t steps has the weight p_t = (t + a)².

    A client keeps Σ p_t v_t as its ``offset`` from Σ p_t times its latest v, which needs no update in the rounds that
    it sits out. It uploads its ``share`` of the average of the global iterates, which nobody holds within a round.
    """

    def __init__(self, work: Work, alpha: float, strong_convexity: float, smoothness: float) -> None:
        super().__init__(work, alpha, adaptive=False)
        self.mu, self.tau = check_positive("strong_convexity", strong_convexity), work.steps or 0
        self.a = max(128 * check_range("smoothness", smoothness, self.mu) / self.mu, self.tau)

    def initial_state(self, model: Weights) -> State:
        return super().initial_state(model) | {"offset": torch.zeros_like(model.params)}

    def local_update(self, cohort: Cohort, message: State) -> State:
        local, total = cohort.model(message["model"]), total_weight(self.a, cohort.round * self.tau)
        share = torch.zeros_like(local.params)
        for batch in cohort.batches(self.work):
            t = (cohort.round - 1) * self.tau + batch.index
            w, v, lr = local[batch.rows], cohort.state["model"][batch.rows], 16 / (self.mu * (t + self.a))
            before = v.clone()
            self.step(cohort, batch, w, lr)
            w -= lr * cohort.grad(w, batch)
            cohort.state["offset"][batch.rows] += total_weight(self.a, t) * (before - v)
            share[batch.rows] += (t + 1 + self.a) ** 2 / total * w.params
        return {"model": local, "share": share}

    def personalize(self, cohort: Cohort, message: State) -> Weights:
        v = cohort.state["model"] + cohort.state["offset"] / max(total_weight(self.a, cohort.round * self.tau), 1)
        return v + (1 - self.alpha) * (message["model"] - v)


class ConvexAPFLServer(Aggregator):
    """Trains the ``iterate``, and offers its weighted average as the global model."""

    def __init__(self, a: float, tau: int) -> None:
        self.a, self.tau = a, tau

    def initial_state(self, server: Server) -> State:
        return {"model": server.initial.clone(), "iterate": server.initial.clone()}

    def run_round(self, server: Server) -> None:
        self.aggregate(server, server.exchange(self.select(server), {"model": server.state["iterate"]}))

    def aggregate(self, server: Server, uploads: Uploads) -> None:
        before, now = (total_weight(self.a, r * self.tau) for r in (server.round - 1, server.round))
        if uploads:
            w, share = uploads.mean("model"), uploads.mean("share")
        else:  # Everyone dropped out, so the iterate stood still for the round's steps.
            w, share = server.state["iterate"], (1 - before / now) * server.state["iterate"].params
        server.state.update(iterate=w, model=w.with_params(before / now * server.state["model"].params + share))


class APFL(Algorithm):
    """Each client trains the global model, and its own v_k through the mixture x = α v_k + (1 − α) w_k that it uses::

        w_k ← w_k − η g_k(w_k)
        v_k ← v_k − η α g_k(x)
        α   ← clip(α − η ⟨v_k − w_k, g_k(x)⟩, 0, 1)      if adaptive

    All three use one batch and the values from before the step. Deng et al., "Adaptive Personalized Federated
    Learning", 2020.

    Args:
        alpha: The weight α of the personal model, at the start; 0 is FedAvg and 1 is Local.
        adaptive: Learn each client's α.
        strong_convexity: The loss's constant μ. With ``smoothness``, it turns on the paper's decaying step, in place
            of the optimizer's, and its weighted average of the iterates. That needs ``steps`` and a fixed α.
        smoothness: The loss's constant L.
        epochs: Local epochs a round (default 1).
        steps: Local steps a round, in place of epochs.
        reducer: Combines the updates (default: the mean, uniform).
        server_optimizer: Applies the combined update with a torch optimizer.
    """

    def __init__(
        self,
        alpha: float = 0.5,
        adaptive: bool = True,
        strong_convexity: float | None = None,
        smoothness: float | None = None,
        epochs: Amount | None = None,
        steps: Amount | None = None,
        reducer: Reducer | None = None,
        server_optimizer: ServerOptimizer | None = None,
    ) -> None:
        work = Work.of(epochs, steps)
        if strong_convexity is None and smoothness is None:
            server = Averaging("all", reducer or Mean("uniform"), server_optimizer)
            super().__init__(APFLClient(work, alpha, adaptive), server)
        elif work.varies:
            raise ValueError("APFL's strongly convex form counts the steps of the run. Give one number of `steps`.")
        elif strong_convexity is None or smoothness is None or not steps or adaptive or reducer or server_optimizer:
            raise ValueError(
                "APFL's strongly convex form needs `strong_convexity`, `smoothness`, `steps` and `adaptive=False`, and "
                "takes no `reducer` or `server_optimizer`."
            )
        else:
            client = ConvexAPFLClient(work, alpha, strong_convexity, smoothness)
            super().__init__(client, ConvexAPFLServer(client.a, client.tau))

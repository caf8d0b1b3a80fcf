"""Per-FedAvg: a global model that is one gradient step from each client's."""

from plfed.algorithms.api import Algorithm, Amount, ClientCallback, Cohort, State, Weights, Work
from plfed.algorithms.averaging import Averaging, ServerOptimizer
from plfed.algorithms.reducers import Mean, Reducer
from plfed.utils.checks import check_positive, check_range


class PerFedAvgClient(ClientCallback):
    plain_steps = True
    privacy_levels: tuple[str, ...] = ("client", "sample")

    def __init__(self, work: Work, inner_lr: float, hessian_free: bool, delta: float) -> None:
        self.work, self.hessian_free = work, hessian_free
        self.inner_lr, self.delta = check_range("inner_lr", inner_lr), check_positive("delta", delta)
        if hessian_free:  # A difference of two noisy gradients, over 2δ, is all noise.
            self.privacy_levels = ("client",)

    def local_update(self, cohort: Cohort, message: State) -> State:
        local = cohort.model(message["model"])
        purposes = ("train", "outer", "hessian") if self.hessian_free else ("train", "outer")
        for inner, outer, *probes in zip(*(cohort.batches(self.work, purpose) for purpose in purposes), strict=True):
            w = local[inner.rows]
            u = cohort.grad(w.with_params(cohort.grad(w, inner).mul_(-self.inner_lr).add_(w.params)), outer)
            for probe in probes:
                ahead, behind = (cohort.grad(w + step * u, probe, clip=False) for step in (self.delta, -self.delta))
                u = u - self.inner_lr * (ahead - behind) / (2 * self.delta)
            w -= u.mul_(cohort.lr)
        return {"model": local}

    def personalize(self, cohort: Cohort, message: State) -> Weights:
        return self.adapt(cohort, message, None)

    def adapt(self, cohort: Cohort, message: State, work: Work | None) -> Weights:
        personal = cohort.model(message["model"])
        for batch in cohort.batches(work or Work(steps=1)):
            v = personal[batch.rows]
            v -= self.inner_lr * cohort.grad(v, batch)
        return personal


class PerFedAvg(Algorithm):
    """Minimises the mean of f_k(w − α ∇f_k(w)). A local step draws separate batches D, D′ and D″::

        u = g(w_k − α g(w_k; D); D′)
        first-order:   w_k ← w_k − η u
        Hessian-free:  w_k ← w_k − η (u − α [g(w_k + δu; D″) − g(w_k − δu; D″)] / 2δ)

    A client uses w after one step of size α on a training batch. Fallah et al., "Personalized Federated Learning with
    Theoretical Guarantees: A Model-Agnostic Meta-Learning Approach", 2020.

    Args:
        inner_lr: The adaptation step α.
        hessian_free: Include the second-order term, by finite differences.
        delta: The length δ of those differences.
        epochs: Local epochs a round (default 1).
        steps: Local steps a round, in place of epochs.
        reducer: Combines the updates (default: the mean, uniform).
        server_optimizer: Applies the combined update with a torch optimizer.
    """

    def __init__(
        self,
        inner_lr: float = 0.03,
        hessian_free: bool = False,
        delta: float = 1e-3,
        epochs: Amount | None = None,
        steps: Amount | None = None,
        reducer: Reducer | None = None,
        server_optimizer: ServerOptimizer | None = None,
    ) -> None:
        client = PerFedAvgClient(Work.of(epochs, steps), inner_lr, hessian_free, delta)
        super().__init__(client, Averaging("all", reducer or Mean("uniform"), server_optimizer))

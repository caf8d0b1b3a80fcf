"""pFedMe: personal models as proximal points of the global one."""

from torch.nn import functional as F

from plfed.algorithms.averaging import Averaging, ServerOptimizer
from plfed.algorithms.reducers import Mean, Reducer
from plfed.checks import check_count, check_positive, check_range
from plfed.engine.batches import Work
from plfed.engine.cohort import Cohort
from plfed.engine.protocol import Algorithm, ClientCallback
from plfed.engine.weights import State, Weights


class MoreauClient(ClientCallback):
    """pFedMe's client. pFedMac's differs in the ridge of the inner problem, and may add an ℓ1 term to it."""

    plain_steps = True

    def __init__(self, work: Work, lam: float, inner_steps: int, inner_lr: float, ridge: float, l1: float = 0) -> None:
        self.work, self.lam = work, check_positive("lam", lam)
        self.inner_steps, self.inner_lr = check_count("inner_steps", inner_steps), check_positive("inner_lr", inner_lr)
        self.ridge, self.l1 = check_range("ridge", ridge), check_range("l1", l1)
        if inner_lr * ridge >= 2:
            raise ValueError(
                f"The inner steps diverge: `inner_lr` times the penalty is {inner_lr * ridge:g}. Keep it below 2."
            )

    def solve(self, cohort: Cohort, start: Weights, work: Work) -> tuple[Weights, Weights]:
        local, personal = cohort.model(start), cohort.model(start)
        for batch in cohort.batches(work):
            w, v = local[batch.rows], personal[batch.rows]
            pull = self.lam * w.params
            for _ in range(self.inner_steps):
                v -= self.inner_lr * (cohort.grad(v, batch) + self.ridge * v.params - pull)
                if self.l1:
                    v.params.copy_(F.softshrink(v.params, self.inner_lr * self.l1))
            w -= cohort.lr * self.lam * (w - v)
        return personal.with_params(local.params), personal

    def local_update(self, cohort: Cohort, message: State) -> State:
        return {"model": self.solve(cohort, message["model"], self.work)[0]}

    def personalize(self, cohort: Cohort, message: State) -> Weights:
        return self.adapt(cohort, message, None)

    def adapt(self, cohort: Cohort, message: State, work: Work | None) -> Weights:
        return self.solve(cohort, message["model"], work or self.work)[1]


class PFedMe(Algorithm):
    """Each client starts at w_k = v = w and, for each of R batches D, takes J inner steps and one outer step::

        J times:  v ← v − η_p [g(v; D) + λ (v − w_k)]
        w_k ← w_k − η λ (w_k − v)
        server:   w ← (1 − β) w + β mean(w_k)

    The personal model is the last v, computed from the current w whenever it is needed. Dinh et al., "Personalized
    Federated Learning with Moreau Envelopes", 2020.

    Args:
        lam: The penalty λ.
        inner_steps: The steps J on each batch.
        inner_lr: Their size η_p.
        server_lr: The server's step β.
        epochs: Local epochs a round, in place of steps.
        steps: The batches R of a round (default 20).
        reducer: Combines the updates (default: the mean, uniform).
        server_optimizer: Applies the combined update with a torch optimizer.
    """

    def __init__(
        self,
        lam: float = 15.0,
        inner_steps: int = 5,
        inner_lr: float = 0.01,
        server_lr: float = 1.0,
        epochs: int | None = None,
        steps: int | None = None,
        reducer: Reducer | None = None,
        server_optimizer: ServerOptimizer | None = None,
    ) -> None:
        client = MoreauClient(Work.of(epochs, steps, Work(steps=20)), lam, inner_steps, inner_lr, ridge=lam)
        super().__init__(client, Averaging("all", reducer or Mean("uniform"), server_optimizer, server_lr))

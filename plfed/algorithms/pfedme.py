"""pFedMe: personal models as proximal points of the global one."""

from typing import Literal

from torch import Tensor

from plfed.algorithms.api import Algorithm, Amount, ClientCallback, Cohort, State, Weights, Work
from plfed.algorithms.averaging import Averaging, ServerOptimizer
from plfed.algorithms.reducers import Mean, Reducer
from plfed.utils.checks import check_choice, check_count, check_positive


class PFedMeClient(ClientCallback):
    privacy_levels = ("client", "sample")
    plain_steps = True

    def __init__(self, work: Work, lam: float, inner_steps: int, inner_lr: float, personal_model: str) -> None:
        self.work, self.lam = work, check_positive("lam", lam)
        self.inner_steps, self.inner_lr = check_count("inner_steps", inner_steps), check_positive("inner_lr", inner_lr)
        self.personal_model = check_choice("personal_model", personal_model, ("inner", "outer"))

    def inner_step(self, v: Weights, w: Weights, gradient: Tensor) -> None:
        v -= self.inner_lr * (gradient + self.lam * (v - w))

    def outer_share(self, cohort: Cohort) -> Tensor | float:
        """The share of the way to v that an outer step takes w_k."""
        return cohort.lr * self.lam

    def solve(self, cohort: Cohort, start: Weights, work: Work) -> dict[str, Weights]:
        """The last v and the last w_k. Gradients are taken at v alone, so both have its buffers."""
        inner, outer = cohort.model(start), cohort.model(start)
        for batch in cohort.batches(work):
            v, w = inner[batch.rows], outer[batch.rows]
            for _ in range(self.inner_steps):
                self.inner_step(v, w, cohort.grad(v, batch))
            w -= self.outer_share(cohort) * (w - v)
        return {"inner": inner, "outer": inner.with_params(outer.params)}

    def local_update(self, cohort: Cohort, message: State) -> State:
        return {"model": self.solve(cohort, message["model"], self.work)["outer"]}

    def personalize(self, cohort: Cohort, message: State) -> Weights:
        return self.adapt(cohort, message, None)

    def adapt(self, cohort: Cohort, message: State, work: Work | None) -> Weights:
        return self.solve(cohort, message["model"], work or self.work)[self.personal_model]


def check_inner_step(inner_lr: float, name: str, penalty: float) -> None:
    """Refuse an inner step that the quadratic penalty alone makes unstable."""
    if (product := inner_lr * penalty) >= 2:
        raise ValueError(f"The inner steps diverge: `inner_lr` times `{name}` is {product:g}. Keep it below 2.")


class PFedMe(Algorithm):
    """Each client starts at w_k = v = w and, for each of R batches D, takes J inner steps and one outer step::

        J times:  v ← v − η_p [g(v; D) + λ (v − w_k)]
        w_k ← w_k − η λ (w_k − v)
        server:   w ← (1 − β) w + β mean(w_k)

    A personal model is computed from the current w whenever it is needed. Dinh et al., "Personalized
    Federated Learning with Moreau Envelopes", 2020.

    Args:
        lam: The penalty λ.
        inner_steps: The steps J on each batch.
        inner_lr: Their size η_p.
        server_lr: The server's step β.
        personal_model: The last v (``inner``), as in the paper, or the last w_k (``outer``), which the authors' code
            scores.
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
        personal_model: Literal["inner", "outer"] = "inner",
        epochs: Amount | None = None,
        steps: Amount | None = None,
        reducer: Reducer | None = None,
        server_optimizer: ServerOptimizer | None = None,
    ) -> None:
        client = PFedMeClient(Work.of(epochs, steps, Work(steps=20)), lam, inner_steps, inner_lr, personal_model)
        check_inner_step(inner_lr, "lam", lam)
        super().__init__(client, Averaging("all", reducer or Mean("uniform"), server_optimizer, server_lr))

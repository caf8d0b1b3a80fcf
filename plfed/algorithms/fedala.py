"""FedALA: a client starts from a blend of its own head and the server's, which it learns weight by weight."""

import torch
from torch import Tensor

from plfed.algorithms.api import Algorithm, Amount, ClientCallback, Cohort, State, Weights, Work
from plfed.algorithms.averaging import Averaging, ServerOptimizer, without_buffers
from plfed.algorithms.reducers import Reducer
from plfed.utils.checks import check_count, check_range

WINDOW, SETTLED = 10, 0.1  # The first blend is learnt until this many passes end on losses with so small a deviation.


class FedALAClient(ClientCallback):
    def __init__(self, work: Work, ala_lr: float, sample_fraction: float, max_passes: int) -> None:
        self.work, self.ala_lr = work, check_range("ala_lr", ala_lr)
        self.sample_fraction = check_range("sample_fraction", sample_fraction, 0, 1, "(]")
        self.max_passes = check_count("max_passes", max_passes)

    def initial_state(self, model: Weights) -> State:
        head = without_buffers(model.select("head"))
        return {"head": head, "blend": torch.ones_like(head.params), "visits": torch.tensor(0)}

    def local_update(self, cohort: Cohort, message: State) -> State:
        return {"model": self.train(cohort, self.personalize(cohort, message), self.work)}

    def train(self, cohort: Cohort, start: Weights, work: Work) -> Weights:
        v = cohort.fit(start, cohort.batches(work))
        cohort.state.update(head=v.select(cohort.state["head"].part), visits=cohort.state["visits"] + 1)
        return v

    def personalize(self, cohort: Cohort, message: State) -> Weights:
        u, v, blend = cohort.model(message["model"]), cohort.state["head"], cohort.state["blend"]
        w = message["model"].select(v.part)
        gap = (w - v) * (cohort.state["visits"] > 0).unsqueeze(1)
        if self.ala_lr and cohort.state["visits"].any():
            self.learn_blend(cohort, u.clone(), w, gap, blend)
        return u.load(w - (1 - blend) * gap)

    def learn_blend(self, cohort: Cohort, u: Weights, w: Weights, gap: Tensor, blend: Tensor) -> None:
        """Learn ``blend`` in place: for no pass at a first visit, until it settles at a second, and then for one."""
        passes = [self.max_passes if visits == 1 else min(visits, 1) for visits in cohort.state["visits"].tolist()]
        some = cohort if self.sample_fraction == 1 else cohort.split(self.sample_fraction, "blend", redraw=True)[1]
        lengths, active = some.count_steps(Work(epochs=1)).flatten().tolist(), [count > 0 for count in passes]
        losses: list[list[Tensor]] = [[] for _ in passes]
        moving = gap.clone()  # Zero for a client that is done.
        for batch in some.feature_batches(u, Work(epochs=dict(zip(cohort.ids, passes, strict=True))), "blend"):
            if not any(active[rows := batch.rows]):
                continue
            blended = u[rows].load(w - (1 - blend[rows]) * gap[rows])
            step = self.ala_lr * cohort.grad(blended, batch, "head", log=False) * moving[rows]
            blend[rows] = (blend[rows] - step).clamp(0, 1)
            for row, loss in enumerate(batch.outputs["loss"], rows.start):
                if active[row] and batch.index + 1 == lengths[row]:
                    losses[row].append(loss)
                    last = losses[row][-WINDOW:]
                    settled = len(losses[row]) > WINDOW and torch.stack(last).std(correction=0) < SETTLED
                    active[row] = len(losses[row]) < passes[row] and not settled
                    moving[row] *= active[row]
            if not any(active):
                return

    def adapt(self, cohort: Cohort, message: State, work: Work | None) -> Weights:
        self.train(cohort, cohort.model(message["model"]), work or Work(epochs=10))
        return self.personalize(cohort, message)


class FedALA(Algorithm):
    """FedAvg, except that a client starts from, and predicts with, the server's body under a blended head::

        u   = v_k + A_k ⊙ (w − v_k)
        A_k ← clip(A_k − η_A g_k(u) ⊙ (w − v_k), 0, 1)      for each batch of a random share of the training data

    v_k is the head that the client last trained, and A_k starts at 1. Zhang et al., "FedALA: Adaptive Local
    Aggregation for Personalized Federated Learning", 2023.

    Args:
        ala_lr: The step η_A of the blend; 0 is FedAvg.
        sample_fraction: The share of a client's training data that the blend is learnt on.
        max_passes: The most passes for a client's first blend, which is learnt until its loss settles.
        epochs: Local epochs a round (default 1).
        steps: Local steps a round, in place of epochs.
        reducer: Combines the updates (default: the mean, weighted by samples).
        server_optimizer: Applies the combined update with a torch optimizer.
    """

    reveals = ("personal",)

    def __init__(
        self,
        ala_lr: float = 1.0,
        sample_fraction: float = 0.8,
        max_passes: int = 50,
        epochs: Amount | None = None,
        steps: Amount | None = None,
        reducer: Reducer | None = None,
        server_optimizer: ServerOptimizer | None = None,
    ) -> None:
        client = FedALAClient(Work.of(epochs, steps), ala_lr, sample_fraction, max_passes)
        super().__init__(client, Averaging("all", reducer, server_optimizer))

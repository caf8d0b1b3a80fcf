"""MR-MTL: personal models that are pulled towards their mean."""

from plfed.algorithms.api import Algorithm, Amount, Cohort, Server, State, Uploads, Weights, Work
from plfed.algorithms.averaging import Averaging, ServerOptimizer
from plfed.algorithms.local import LocalClient
from plfed.algorithms.reducers import Mean, Reducer
from plfed.utils.checks import check_range


class MRMTLClient(LocalClient):
    privacy_levels = ("sample",)

    def __init__(self, work: Work, lam: float) -> None:
        self.work, self.lam = work, check_range("lam", lam)

    def local_update(self, cohort: Cohort, message: State) -> State:
        v, w = cohort.state["model"], message["model"]
        before = v.clone()
        self.fit_personal(cohort, v, w, self.work)
        return {"model": v.with_params(w.params + (v - before))}

    def adapt(self, cohort: Cohort, message: State, work: Work | None) -> Weights:
        return self.fit_personal(cohort, cohort.model(message["model"]), message["model"], work or Work(epochs=10))

    def fit_personal(self, cohort: Cohort, v: Weights, w: Weights, work: Work) -> Weights:
        return cohort.fit(v, cohort.batches(work), correction=lambda vk, _: self.lam * (vk - w))


class MRMTLServer(Averaging):
    privacy_levels = ("sample",)

    def aggregate(self, server: Server, uploads: Uploads) -> None:
        """A client that sat out has changed by zero. Leaving it out would make w overshoot the mean, and diverge."""
        w = server.state["model"]
        mean = self.reduce(server, w, uploads)
        self.move_towards(server, mean.with_params(w.params + len(uploads) / server.num_clients * (mean - w)))


class MRMTL(Algorithm):
    """Each client keeps one model v_k, which is never reset, and the server keeps the mean w of all K::

        client:  v_k ← v_k − η [g_k(v_k) + λ (v_k − w)]
        server:  w ← w + (1/K) Σ (this round's change of v_k)

    It passes over the data once where Ditto does twice, so it needs less noise under ``SamplePrivacy``. Liu et al.,
    "On Privacy and Personalization in Cross-Silo Federated Learning", 2022.

    Args:
        lam: The strength λ of the pull; 0 is Local.
        epochs: Local epochs a round (default 1).
        steps: Local steps a round, in place of epochs.
        reducer: Combines the updates (default: the mean, uniform).
        server_optimizer: Applies the combined update with a torch optimizer.
    """

    reveals = ("personal",)

    def __init__(
        self,
        lam: float = 0.1,
        epochs: Amount | None = None,
        steps: Amount | None = None,
        reducer: Reducer | None = None,
        server_optimizer: ServerOptimizer | None = None,
    ) -> None:
        client = MRMTLClient(Work.of(epochs, steps), lam)
        super().__init__(client, MRMTLServer("all", reducer or Mean("uniform"), server_optimizer))

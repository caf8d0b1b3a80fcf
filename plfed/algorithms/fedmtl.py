"""Fed-MTL: personal models coupled by a fixed task matrix."""

import math
from collections.abc import Sequence
from typing import Literal

from torch import Tensor

from plfed.algorithms.api import Aggregator, Algorithm, Amount, Batch, Cohort, Server, State, Uploads, Weights, Work
from plfed.algorithms.averaging import without_buffers
from plfed.algorithms.local import LocalClient
from plfed.utils.checks import check_choice, check_range


class FedMTLClient(LocalClient):
    privacy_levels = ("sample",)

    def local_update(self, cohort: Cohort, message: State) -> State:
        def correction(v: Weights, batch: Batch) -> Tensor:
            return 2 * message["gamma"] * ((1 + message["diagonal"]) * v.params + message["others"][batch.rows])

        v = cohort.fit(cohort.state["model"], cohort.batches(self.work), correction=correction)
        return {"own": without_buffers(v)}


class FedMTLServer(Aggregator):
    """Keeps every client's last upload. Ω covers the sampled clients, as it is sent before any of them drops out."""

    privacy_levels = ("sample",)
    stacked = ("own",)

    def __init__(self, gamma: float | None, omega: str) -> None:
        self.gamma = None if gamma is None else check_range("gamma", gamma)
        self.power = 1 if check_choice("omega", omega, ("centring", "elementwise")) == "centring" else 2

    def initial_state(self, server: Server) -> State:
        server.check_memory(server.num_clients * server.initial.params.nbytes, "Use fewer clients or a smaller model")
        return {"models": server.initial.params.repeat(server.num_clients, 1)}

    def message(self, server: Server) -> State:
        gamma = 10.0 ** -(math.floor(math.log10(server.initial.part.size)) + 2) if self.gamma is None else self.gamma
        return {"gamma": gamma, "diagonal": (1 - 1 / server.num_sampled) ** self.power}

    def personal_message(self, server: Server, clients: Sequence[int]) -> State:
        models = server.state["models"][list(clients)]
        return {"others": (-1 / len(clients)) ** self.power * (models.sum(0) - models)}

    def aggregate(self, server: Server, uploads: Uploads) -> None:
        server.state["models"][uploads.clients] = uploads.stack("own").params


class FedMTL(Algorithm):
    """Client k trains v_k on f_k(v_k) + γ [‖W‖² + trace(W Ω Wᵀ)], where W holds the round's m models as they began it.

    The added gradient is 2γ [v_k + Ω_kk v_k + Σ_{j≠k} Ω_kj v_j]. This is the multi-task baseline of Collins et al.,
    2021, after Smith et al., "Federated Multi-Task Learning", 2017; it is not that paper's solver, MOCHA.

    Args:
        gamma: The penalty γ. By default 10^−(⌊log₁₀ d⌋ + 2) for d weights, as in the FedRep code.
        omega: Ω is the ``centring`` matrix I − 11ᵀ/m, which pulls models together, or its ``elementwise`` square, as
            in the FedRep code.
        epochs: Local epochs a round (default 1).
        steps: Local steps a round, in place of epochs.
    """

    reveals = ("personal",)

    def __init__(
        self,
        gamma: float | None = None,
        omega: Literal["centring", "elementwise"] = "centring",
        epochs: Amount | None = None,
        steps: Amount | None = None,
    ) -> None:
        super().__init__(FedMTLClient(Work.of(epochs, steps)), FedMTLServer(gamma, omega))

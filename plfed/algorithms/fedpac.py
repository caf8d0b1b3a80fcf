"""FedPAC: features aligned to prototypes, and heads mixed so as to trade bias against variance."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from plfed.algorithms.api import Algorithm, Amount, ClientCallback, Cohort, Server, State, Uploads, Weights, Work
from plfed.algorithms.averaging import Averaging, put_rows
from plfed.algorithms.fedproto import alignment, no_prototypes, update_prototypes
from plfed.utils.checks import check_range

SMALLEST_SHARE = 1e-3


def head_shares(variances: Tensor, moments: Tensor) -> Tensor:
    """Row k is the a ≥ 0 with Σa = 1 that minimises aᵀQa, where Q_ij = δ_ij V_i + ⟨H_k − H_i, H_k − H_j⟩."""
    from scipy.optimize import nnls

    moments, diagonal = moments.flatten(1).cpu().double(), np.diag(variances.cpu().double().numpy())
    products, rows = (moments @ moments.T).numpy(), []
    for k, own in enumerate(products):
        q = diagonal + own[k] - own - own[:, None] + products
        values, vectors = np.linalg.eigh(q / (q.diagonal().mean() or 1))
        root = np.sqrt(values.clip(min=1e-12))[:, None] * vectors.T
        # The b ≥ 0 that minimises bᵀQb + (Σb − 1)² is a multiple of a.
        b = nnls(np.vstack([root, np.ones(len(q))]), np.r_[np.zeros(len(q)), 1], maxiter=30 * len(q))[0]
        b[b < min(SMALLEST_SHARE * b.sum(), b.max())] = 0
        rows.append(b / b.sum())
    return torch.from_numpy(np.stack(rows))


class FedPACClient(ClientCallback):
    needs = ("classes", "features")

    def __init__(self, work: Work, lam: float, head_lr: float) -> None:
        self.work, self.lam, self.head_lr = work, check_range("lam", lam), check_range("head_lr", head_lr)

    def local_update(self, cohort: Cohort, message: State) -> State:
        w, counts = cohort.model(message["model"], message["head"]), cohort.class_counts().unsqueeze(2)
        received = cohort.evaluate_all(cohort.model(message["model"])[0])
        moments = counts / cohort.sizes.unsqueeze(2) * cohort.class_means(received)
        energy = torch.stack([seen.features.square().sum(1).mean() for seen in received])
        variance = (energy - moments.square().sum((1, 2))) / cohort.sizes.flatten()

        for batch in cohort.feature_batches(w, Work(epochs=1), "head"):
            own = w[batch.rows]
            own.load(own.select("head") - self.head_lr * cohort.grad(own, batch, "head"))
        cohort.fit(w, cohort.batches(self.work), "body", loss=alignment(message, self.lam))
        statistics = {"variance": variance, "moments": moments, "sums": counts * cohort.class_means(w)}
        return {"model": w.select("body"), "head": w.select("head"), **statistics, "counts": counts}

    def personalize(self, cohort: Cohort, message: State) -> Weights:
        return cohort.model(message["model"], message["head"])

    def adapt(self, cohort: Cohort, message: State, work: Work | None) -> Weights:
        return cohort.fit_part(cohort.model(message["model"]), work or Work(epochs=10), "head")


class FedPACServer(Averaging):
    """Keeps each client's mixed head until that client's next visit."""

    stacked = ("head", "variance", "moments")
    summed, sparse = ("sums", "counts"), ("moments", "sums", "counts")

    def initial_state(self, server: Server) -> State:
        head = server.initial.select("head")
        server.check_memory(server.num_clients * head.nbytes, "Use fewer clients or a smaller head")
        heads = head.with_params(head.params.repeat(server.num_clients, 1))
        return super().initial_state(server) | no_prototypes(server) | {"heads": heads}

    def message(self, server: Server) -> State:
        return {key: server.state[key] for key in ("model", "prototypes", "known")}

    def personal_message(self, server: Server, clients: Sequence[int]) -> State:
        return {"head": server.state["heads"][list(clients)]}

    scoring_message = personal_message

    def aggregate(self, server: Server, uploads: Uploads) -> None:
        super().aggregate(server, uploads)
        update_prototypes(server, uploads.sum("sums"), uploads.sum("counts").flatten())
        heads = uploads.stack("head")
        shares = head_shares(uploads.stack("variance"), uploads.stack("moments")).to(heads.params)
        put_rows(server.state["heads"], uploads.clients, heads.with_params(shares @ heads.params))


class FedPAC(Algorithm):
    """A client trains its head for an epoch, then the body on FedProto's loss. The server mixes the heads::

        client, on the received body:  H_k = the rows π_kc μ_kc,   V_k = (mean ‖z‖² − ‖H_k‖²) / n_k
        server, for each k:  a = argmin aᵀQa over a ≥ 0, Σa = 1,   Q_ij = δ_ij V_i + ⟨H_k − H_i, H_k − H_j⟩
                             h_k ← Σ_j a_j h_j

    π_kc is the share of class c on client k, and μ_kc its mean features. Bodies and prototypes are averaged by
    samples. Xu et al., "Personalized Federated Learning with Feature Alignment and Classifier Collaboration", 2023.

    Args:
        lam: The weight λ of the pull towards the prototypes.
        head_lr: The size of the head's plain gradient steps.
        epochs: Local epochs for the body (default 1).
        steps: Local steps for the body, in place of epochs.
    """

    reveals = ("personal", "statistics")

    def __init__(
        self, lam: float = 1.0, head_lr: float = 0.1, epochs: Amount | None = None, steps: Amount | None = None
    ) -> None:
        super().__init__(FedPACClient(Work.of(epochs, steps), lam, head_lr), FedPACServer("body"))

"""FlexLoRA: average what the adapters add, and give each client the best fit to that at its own rank."""

import torch
from torch import Tensor
from torch.nn import functional as F

from plfed.algorithms.api import Algorithm, Amount, Cohort, Server, State, Uploads, Weights, Work, lora_layers
from plfed.algorithms.averaging import Averaging, FedAvgClient


def factors(w: Weights) -> list[tuple[Tensor, Tensor, float]]:
    """Each layer's A and Bᵀ, as views with a row for each of the r directions, and its scale s."""
    named, lead = w.named(), w.params.dim()
    return [(named[own.a].flatten(lead), named[own.b].flatten(lead).mT, own.scale) for own in lora_layers(w.part)]


def leading_directions(a: Tensor, b: Tensor, rank: int) -> list[Tensor]:
    """Vᵀ and (UΣ)ᵀ of bᵀa = UΣVᵀ, in ``rank`` rows. The product itself is never formed."""
    (q_a, r_a), (q_b, r_b) = torch.linalg.qr(a.T), torch.linalg.qr(b.T)
    u, sigma, v = torch.linalg.svd(r_b @ r_a.T, full_matrices=False)
    return [F.pad(rows, (0, 0, 0, rank - len(sigma))) for rows in (v @ q_a.T, (q_b @ u * sigma).T)]


class FlexLoRAClient(FedAvgClient):
    """The ``factors`` of all layers travel side by side, as Aᵢ and s Bᵢᵀ, with rows of zeros beyond a client's rank."""

    def personalize(self, cohort: Cohort, message: State) -> Weights:
        w = cohort.model(message["model"])
        if "factors" in message:
            views = [pair for a, b, s in factors(w) for pair in ((a, 1), (b, s))]
            pieces = message["factors"].split([view.shape[2] for view, _ in views], 1)
            for (view, scale), rows in zip(views, pieces, strict=True):
                view[:, : len(rows)] = rows[: view.shape[1]] / scale
        return w

    def local_update(self, cohort: Cohort, message: State) -> State:
        w = cohort.fit(self.personalize(cohort, message), cohort.batches(self.work))
        own = [F.pad(t, (0, 0, 0, message["rank"] - t.shape[1])) for a, b, s in factors(w) for t in (a, s * b)]
        rest = w.select(message["model"].part)
        return {"factors": torch.cat(own, 2)} | ({"model": rest} if rest.part.size else {})

    def adapt(self, cohort: Cohort, message: State, work: Work | None) -> Weights:
        return self.personalize(cohort, message)


class FlexLoRAServer(Averaging):
    stacked = sparse = ("factors",)

    def initial_state(self, server: Server) -> State:
        whole, layers = server.initial.part, lora_layers(server.initial.part)
        names = {name for layer in layers for name in (layer.a, layer.b)}
        if not layers or names != {n for n in whole.params if ".lora_" in n} or not all(own.plain for own in layers):
            raise ValueError(
                "FlexLoRA needs LoRA adapters that are s B A, and train both factors. Set the model's `lora_rank`, and "
                "do without `freeze_lora_a`, DoRA, a bias on B, and adapters on embeddings."
            )
        rank = max(len(a) for member in server.members for a, _, _ in factors(member))
        return {"model": server.initial.select(~whole.of(names)).clone(), "rank": rank}

    def message(self, server: Server) -> State:
        return dict(server.state)

    def aggregate(self, server: Server, uploads: Uploads) -> None:
        widths = [t.shape[1] for a, b, _ in factors(server.initial) for t in (a, b)]
        pieces, p = uploads.stack("factors").split(widths, 2), (uploads.sizes / uploads.sizes.sum()).view(-1, 1, 1)
        pairs = ((a.flatten(0, 1), (p * b).flatten(0, 1)) for a, b in zip(pieces[::2], pieces[1::2], strict=True))
        found = [rows for a, b in pairs for rows in leading_directions(a, b, server.state["rank"])]
        server.state["factors"] = torch.cat(found, 1)
        if server.state["model"].part.size:
            super().aggregate(server, uploads)


class FlexLoRA(Algorithm):
    """Σ p_k s_k B_k A_k = UΣVᵀ, and a client of rank r_k continues from B_k = U[:, :r_k] Σ[:r_k] / s_k, A_k = Vᵀ[:r_k].

    The p_k go by samples, and a task head is averaged. Bai et al., "Federated Fine-tuning of Large Language Models
    under Heterogeneous Tasks and Client Resources", 2024.

    Args:
        epochs: Local epochs a round (default 1).
        steps: Local steps a round, in place of epochs.
    """

    alike = ("base",)

    def __init__(self, epochs: Amount | None = None, steps: Amount | None = None) -> None:
        super().__init__(FlexLoRAClient(Work.of(epochs, steps)), FlexLoRAServer())

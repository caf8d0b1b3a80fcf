"""FedEx-LoRA: average the adapters' factors, and put what that loses into the frozen weights."""

import torch

from plfed.algorithms.api import Aggregator, Algorithm, Amount, Cohort, Server, State, Uploads, Work, lora_layers
from plfed.algorithms.averaging import FedAvgClient, shared_part
from plfed.utils.checks import check_choice

ADAPTED_WEIGHTS = "*.base_layer.weight"


class FedExLoRAClient(FedAvgClient):
    def local_update(self, cohort: Cohort, message: State) -> State:
        w = super().local_update(cohort, message)["model"]
        return {"model": w.select(~w.part.resolve(ADAPTED_WEIGHTS))}


class ExactAveraging(Aggregator):
    stacked = ("model",)

    def __init__(self, weighting: str) -> None:
        self.weighting = check_choice("weighting", weighting, ("uniform", "samples"))

    def initial_state(self, server: Server) -> State:
        whole = server.initial.part
        if not (layers := lora_layers(whole)):
            raise ValueError("FedExLoRA needs a model with LoRA adapters. Set its `lora_rank`, or use FedAvg.")
        embeddings = [name for name in whole.params if ".lora_embedding_" in name]
        if odd := embeddings + [layer.a for layer in layers if not layer.plain or layer.weight not in whole.buffers]:
            raise ValueError(
                f"FedExLoRA needs each layer to be W + s B A with its own frozen W, and that of `{odd[0]}` is not. "
                "Do without DoRA, a bias on B, and adapters on embeddings or tied layers."
            )
        return {"model": shared_part(server, "all")}

    def aggregate(self, server: Server, uploads: Uploads) -> None:
        start, stack = server.state["model"], uploads.stack("model").named()
        model = start.clone().load(uploads.mean("model"))
        p = uploads.sizes if self.weighting == "samples" else torch.ones_like(uploads.sizes)
        tensors = model.named()
        for layer in lora_layers(model.part):
            if layer.a in stack and layer.b in stack:  # With a frozen factor the mean is exact already.
                a, b = ((stack[name] - tensors[name]).flatten(2) for name in (layer.a, layer.b))
                residual = torch.einsum("k,kor,kri->oi", p / p.sum(), b, a)
                tensors[layer.weight] += layer.as_update(residual, tensors[layer.weight])
        server.state["model"] = model


class FedExLoRA(Algorithm):
    """FedAvg on LoRA's factors, made exact: W ← W + s Σ p_k (B_k − B̄)(A_k − Ā), and (A, B) ← (Ā, B̄).

    W + s B̄ Ā is then the mean of the clients' merged weights. Clients send their factors, and are sent each adapted W
    too. Singhal et al., "FedEx-LoRA: Exact Aggregation for Federated and Efficient Fine-Tuning of Foundation Models",
    2024.

    Args:
        epochs: Local epochs a round (default 1).
        steps: Local steps a round, in place of epochs.
        weighting: The weights p_k: ``uniform``, as the authors have them, or by ``samples``.
    """

    moves_frozen = (ADAPTED_WEIGHTS,)

    def __init__(self, epochs: Amount | None = None, steps: Amount | None = None, weighting: str = "uniform") -> None:
        super().__init__(FedExLoRAClient(Work.of(epochs, steps)), ExactAveraging(weighting))

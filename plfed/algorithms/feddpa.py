"""FedDPA: a shared and a personal LoRA adapter, whose outputs are mixed."""

import torch
from torch import Tensor

from plfed.algorithms.api import Algorithm, Amount, Batch, Cohort, Part, Server, State, Weights, Work, lora_layers
from plfed.algorithms.averaging import Averaging, FedAvgClient, ServerOptimizer
from plfed.algorithms.reducers import Mean, Reducer
from plfed.utils.checks import check_range


def personal_adapter(whole: Part) -> Part:
    """L: the adapter that lies in the head, beside one that does not."""
    layers, head = lora_layers(whole), whole.resolve("head").names
    personal = {layer.adapter for layer in layers if layer.b in head}
    factors = {name for layer in layers if layer.adapter in personal for name in (layer.a, layer.b)}
    one_of_two = factors and factors <= head and len(factors) != 2 * len(layers)
    if not (one_of_two and all(layer.plain for layer in layers)):
        raise ValueError(
            "FedDPA needs two plain LoRA adapters, of which one is in the head. Set the model's `lora_rank`, and its "
            "`personal` to adapter."
        )
    return whole.of(factors)


class FedDPAClient(FedAvgClient):
    privacy_levels = ("client",)

    def __init__(self, work: Work, personal_work: Work, alpha: float) -> None:
        self.work, self.personal_work, self.alpha = work, personal_work, check_range("alpha", alpha, 0, 1, "[]")

    def initial_state(self, model: Weights) -> State:
        return {"model": model.select("head"), "trained": torch.zeros(1, dtype=torch.bool)}

    def local_update(self, cohort: Cohort, message: State) -> State:
        if cohort.round > 1:
            v = self.fit_personal(cohort, self.with_own_head(cohort, message), self.personal_work)
            cohort.state.update(model=v.select("head"), trained=torch.ones_like(cohort.state["trained"]))
        shared = message["model"].part
        return {"model": cohort.fit(cohort.model(message["model"]), cohort.batches(self.work), shared).select(shared)}

    def personalize(self, cohort: Cohort, message: State) -> Weights:
        v = self.with_own_head(cohort, message)
        return v.with_params(v.params * torch.where(cohort.state["trained"], self.mixture(v), 1))

    def adapt(self, cohort: Cohort, message: State, work: Work | None) -> Weights:
        v = self.fit_personal(cohort, cohort.model(message["model"]), work or Work(epochs=10))
        return v.with_params(v.params * self.mixture(v))

    def with_own_head(self, cohort: Cohort, message: State) -> Weights:
        """The server's model, with the adapter and the task head of each client that has trained its own."""
        v, trained = cohort.model(message["model"]), cohort.state["trained"].flatten()
        own = cohort.model(message["model"], cohort.state["model"]).named()
        for name, rows in v.named().items():
            rows[trained] = own[name][trained]
        return v

    def mixture(self, v: Weights) -> Tensor:
        """The factor on each weight that turns G(x) + L(x) into (1 − α) G(x) + α L(x)."""
        factors, personal = v.params.new_ones(v.part.size), personal_adapter(v.part)
        named = v.part.split(factors)
        for layer in lora_layers(v.part):
            if layer.b in named:
                named[layer.b].fill_(self.alpha if layer.b in personal.names else 1 - self.alpha)
        return factors

    def fit_personal(self, cohort: Cohort, v: Weights, work: Work) -> Weights:
        """Train the head within the mixture. The optimizer steps on the mixture's gradient, by the chain rule."""
        factors = self.mixture(v)
        own = factors[v.part.columns(v.part.resolve("head"))]

        def gradient(_: Weights, batch: Batch) -> Tensor:
            rows = v[batch.rows]
            return own * cohort.grad(Weights(v.part, rows.params * factors, rows.buffers), batch, "head")

        batches = cohort.batches(work, "personal")
        return cohort.fit(v, batches, "head", correction=gradient, loss=lambda *_: None, name="personal")


class SharedAdapterAveraging(Averaging):
    """Holds and averages everything but the personal adapter."""

    privacy_levels = ("client",)

    def initial_state(self, server: Server) -> State:
        shared = ~personal_adapter(server.initial.part)
        return super().initial_state(server) | {"model": server.initial.select(shared).clone()}


class FedDPA(Algorithm):
    """From round 2, a client trains its adapter L in W x + (1 − α) G(x) + α L(x). It then trains G in W x + G(x).

    The server averages G. Each of the two steps has a task head of its own, and a client's starts from the server's.
    This is the variant FedDPA-T, with α fixed. Yang et al., "Dual-Personalizing Adapter for Federated Foundation
    Models", 2024.

    Args:
        alpha: The personal adapter's share α of the mixture.
        epochs: Local epochs a round (default 1).
        steps: Local steps a round, in place of epochs.
        personal_epochs: Epochs for the personal adapter (default: as for the shared one).
        personal_steps: Steps for the personal adapter, in place of epochs.
        reducer: Combines the updates (default: the mean, uniform).
        server_optimizer: Applies the combined update with a torch optimizer.
    """

    def __init__(
        self,
        alpha: float = 0.5,
        epochs: Amount | None = None,
        steps: Amount | None = None,
        personal_epochs: Amount | None = None,
        personal_steps: Amount | None = None,
        reducer: Reducer | None = None,
        server_optimizer: ServerOptimizer | None = None,
    ) -> None:
        work = Work.of(epochs, steps)
        client = FedDPAClient(work, Work.of(personal_epochs, personal_steps, work, "personal_"), alpha)
        super().__init__(client, SharedAdapterAveraging("all", reducer or Mean("uniform"), server_optimizer))

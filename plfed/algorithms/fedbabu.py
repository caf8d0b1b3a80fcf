"""FedBABU: train the body under a fixed head, then fine-tune."""

from plfed.algorithms.api import Cohort, State, Weights, lora_layers
from plfed.algorithms.fedavg_ft import FedAvgFT, FineTuningClient


class FedBABUClient(FineTuningClient):
    privacy_levels = ("client", "sample")

    def initial_state(self, model: Weights) -> State:
        head = model.select("head").named()
        if any(lora.b in head and lora.a not in head and not head[lora.b].any() for lora in lora_layers(model.part)):
            raise ValueError(
                "FedBABU keeps the head as it starts, and with LoRA's B at zero A would never move. Set the model's "
                "`personal` to head."
            )
        return super().initial_state(model)

    def local_update(self, cohort: Cohort, message: State) -> State:
        w = cohort.fit(cohort.model(message["model"]), cohort.batches(self.work), "body")
        return {"model": w.select("body")}


class FedBABU(FedAvgFT):
    """Clients train and share the body alone. The head keeps its initial value until each client fine-tunes.

    Oh et al., "FedBABU: Towards Enhanced Representation for Federated Image Classification", 2022.

    Args:
        epochs: Local epochs a round (default 1).
        steps: Local steps a round, in place of epochs.
        finetune_epochs: Epochs of fine-tuning.
        finetune_part: What is fine-tuned.
        reducer: Combines the updates (default: the mean, weighted by samples).
        server_optimizer: Applies the combined update with a torch optimizer.
    """

    _client, _shared = FedBABUClient, "body"

"""FedAvg in Apple's `pfl` simulator, a round at a time. Install it with `pip install pfl`."""

import os
from copy import deepcopy

import torch
from torch import nn
from torch.nn import functional as F


def pfl_round(network, clients, batch_size, device):
    """A function that runs the next round."""
    os.environ["PFL_PYTORCH_DEVICE"] = device  # Read when pfl is imported.
    from pfl.aggregate.simulate import SimulatedBackend
    from pfl.aggregate.weighting import WeightByDatapoints
    from pfl.algorithm import FederatedAveraging, NNAlgorithmParams
    from pfl.callback.base import TrainingProcessCallback
    from pfl.data import FederatedDataset, get_user_sampler
    from pfl.hyperparam import NNEvalHyperParams, NNTrainHyperParams
    from pfl.metrics import Metrics
    from pfl.model.pytorch import PyTorchModel

    class Module(nn.Sequential):
        def loss(self, inputs, labels, eval=False):
            return F.cross_entropy(self(inputs), labels)

        def metrics(self, inputs, labels, eval=True):
            return {}

    class OneRound(TrainingProcessCallback):
        def after_central_iteration(self, aggregate_metrics, model, *, central_iteration):
            return True, Metrics()

    module = Module(deepcopy(network.body), deepcopy(network.head)).to(device)
    model = PyTorchModel(
        module,
        local_optimizer_create=lambda params, lr: network.optimizer(params, **network.options),
        central_optimizer=torch.optim.SGD(module.parameters(), lr=1.0),
    )
    tensors = {client: [tensor.to(device) for tensor in dataset.tensors] for client, dataset in clients.items()}
    data = FederatedDataset.from_slices(tensors, get_user_sampler("minimize_reuse", list(tensors)))
    backend, algorithm = SimulatedBackend(data, None, postprocessors=[WeightByDatapoints()]), FederatedAveraging()
    rounds = NNAlgorithmParams(10**6, evaluation_frequency=10**6, train_cohort_size=len(clients), val_cohort_size=0)
    local = NNTrainHyperParams(
        local_num_epochs=1, local_learning_rate=network.options["lr"], local_batch_size=batch_size
    )
    scoring = NNEvalHyperParams(local_batch_size=None)
    return lambda: algorithm.run(rounds, backend, model, local, scoring, [OneRound()], send_metrics_to_platform=False)

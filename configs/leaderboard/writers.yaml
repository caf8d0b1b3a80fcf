# For `plfed compare`: FEMNIST with each of 40 writers as a client, for one or two algorithms of each family. Each has
# three seeds and four tries, as in all.yaml. Clients learn more slowly here, so the rates are higher.
data:
  class_path: FEMNIST
  init_args:
    partition:
      class_path: Natural
      init_args: {num_clients: 40}
    val_fraction: 0.15
    batch_size: 20
model:
  class_path: MLP
  init_args: {hidden: [32]}
optimizer:
  class_path: torch.optim.SGD
trainer:
  max_rounds: 25
  participation: 1.0
  check_val_every_n_rounds: 25
  enable_checkpointing: false
seeds: [0, 1, 2]
grid: {
  optimizer.lr: [0.1, 0.2, 0.4, 0.8],
  FedDyn.mu: [0.01, 0.1], FedDyn.optimizer.lr: &two [0.2, 0.4],
  Ditto.mu: [0.1, 1.0], Ditto.optimizer.lr: *two,
  FedAMP.lam: [0.001, 0.01], FedAMP.optimizer.lr: *two,
}
algorithms:
  - Local: {epochs: 3}
  - Pooled
  - FedAvg
  - {algorithm: FedDyn, trainer: {gradient_clip_val: 10}}
  - FedAvgFT
  - KNNPer
  - {algorithm: FedBN, model: {init_args: {batch_norm: true}}}
  - FedRep: {head_epochs: 3}
  - Ditto
  - FedAMP

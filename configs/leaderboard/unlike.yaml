# Stacked on label_skew.yaml: the algorithms for clients with unlike models, with the seeds and tries of all.yaml.
model:
  class_path: ModelGroup
  init_args:
    members:
      - {class_path: MLP, init_args: {hidden: [32]}}
      - {class_path: MLP, init_args: {hidden: [64, 32]}}
    features: 32
    shared: {class_path: MLP, init_args: {hidden: [16]}}
optimizer:
  class_path: torch.optim.SGD
trainer:
  max_rounds: 75
  participation: 1.0
  check_val_every_n_rounds: 75
  enable_checkpointing: false
seeds: [0, 1, 2]
grid: {
  optimizer.lr: [0.02, 0.05, 0.1, 0.2],
  FedGH.server_lr: [0.01, 0.1], FedGH.optimizer.lr: &two [0.05, 0.2],
  FedProto.lam: [0.1, 1.0], FedProto.optimizer.lr: *two,
  FedTGP.lam: [0.2, 2.0], FedTGP.optimizer.lr: *two,
  FD.lam: [0.1, 1.0], FD.optimizer.lr: *two,
  FML.alpha: [0.5, 0.9], FML.optimizer.lr: *two,
}
algorithms:
  - Local: {epochs: 2}
  - LGFedAvg
  - FedGH
  - FedProto
  - FedTGP: {server_epochs: 10}
  - FD
  - FML
  - FedKD
  - FedMRL

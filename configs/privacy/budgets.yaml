# For `plfed compare`: what privacy for clients costs FedAvg, FedRep and Ditto on Fashion-MNIST, at three budgets.
# The clipping norm is the best of 0.2, 0.6 and 2 for FedAvg and FedRep, on validation data at ε = 2 with seed 0.
model:
  class_path: MLP
  init_args: {hidden: [32], lr: 0.05}
data:
  class_path: FashionMNIST
  init_args:
    partition:
      class_path: Shards
      init_args: {num_clients: 1000, classes_per_client: 2}
    batch_size: 20
trainer:
  max_rounds: 30
  participation: 0.2
  enable_checkpointing: false
seeds: [0]
algorithms:
  - Local
  - {name: FedAvg, algorithm: &fedavg FedAvg}
  - {name: FedRep, algorithm: &fedrep {class_path: FedRep, init_args: {head_epochs: 3}}}
  - {name: Ditto, algorithm: &ditto {class_path: Ditto, init_args: {mu: 0.1}}}
  - {name: FedAvg 8, algorithm: *fedavg, trainer: &loose {privacy: {class_path: ClientPrivacy, init_args: {epsilon: 8, clip_norm: 0.6}}}}
  - {name: FedRep 8, algorithm: *fedrep, trainer: *loose}
  - {name: Ditto 8, algorithm: *ditto, trainer: *loose}
  - {name: FedAvg 2, algorithm: *fedavg, trainer: &medium {privacy: {class_path: ClientPrivacy, init_args: {epsilon: 2, clip_norm: 0.6}}}}
  - {name: FedRep 2, algorithm: *fedrep, trainer: *medium}
  - {name: Ditto 2, algorithm: *ditto, trainer: *medium}
  - {name: FedAvg 0.5, algorithm: *fedavg, trainer: &tight {privacy: {class_path: ClientPrivacy, init_args: {epsilon: 0.5, clip_norm: 0.6}}}}
  - {name: FedRep 0.5, algorithm: *fedrep, trainer: *tight}
  - {name: Ditto 0.5, algorithm: *ditto, trainer: *tight}

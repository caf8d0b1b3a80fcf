# For `plfed compare`: Ditto and FedAvg on Fashion-MNIST, as more and more clients are corrupt, under two attacks.
# The steps, rounds and clients a round are those of Ditto's authors. The model and the partition are plfed's choice.
model:
  class_path: MLP
data:
  class_path: FashionMNIST
  init_args:
    partition:
      class_path: Shards
      init_args: {num_clients: 100, classes_per_client: 5}
    batch_size: 16
optimizer:
  class_path: torch.optim.SGD
  init_args: {lr: 0.05}
trainer:
  max_rounds: 5000
  participation: 0.1
seeds: [0]
algorithms:
  - {name: FedAvg 0, algorithm: &fedavg {class_path: FedAvg, init_args: {steps: 2}}}
  - {name: Ditto 0, algorithm: &ditto {class_path: Ditto, init_args: {mu: 1.0, steps: 2}}}
  - {name: FedAvg labels 20, algorithm: *fedavg, trainer: {corruption: {fraction: 0.2}}}
  - {name: Ditto labels 20, algorithm: *ditto, trainer: {corruption: {fraction: 0.2}}}
  - {name: FedAvg labels 50, algorithm: *fedavg, trainer: {corruption: {fraction: 0.5}}}
  - {name: Ditto labels 50, algorithm: *ditto, trainer: {corruption: {fraction: 0.5}}}
  - {name: FedAvg replacement 20, algorithm: *fedavg, trainer: {corruption: {fraction: 0.2, attack: replacement}}}
  - {name: Ditto replacement 20, algorithm: *ditto, trainer: {corruption: {fraction: 0.2, attack: replacement}}}
  - {name: FedAvg replacement 50, algorithm: *fedavg, trainer: {corruption: {fraction: 0.5, attack: replacement}}}
  - {name: Ditto replacement 50, algorithm: *ditto, trainer: {corruption: {fraction: 0.5, attack: replacement}}}

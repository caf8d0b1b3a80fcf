# FedKD on Fashion-MNIST, with 100 clients of 2 classes each.
model:
  class_path: FedKDModel
data:
  class_path: FashionMNIST
  init_args:
    partition:
      class_path: Shards
      init_args: {num_clients: 100, classes_per_client: 2}
    batch_size: 50
    val_fraction: 0.1
algorithm:
  class_path: FedKD
  init_args: {energy: 0.95, last_energy: 0.98, epochs: 1}
optimizer:
  class_path: torch.optim.SGD
  init_args: {lr: 0.1}
trainer:
  max_rounds: 100
  participation: 0.1
  check_val_every_n_rounds: 50

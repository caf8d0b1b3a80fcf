# PFedMac on Fashion-MNIST, with 100 clients of 2 classes each.
model:
  class_path: MLP
data:
  class_path: FashionMNIST
  init_args:
    partition:
      class_path: Shards
      init_args: {num_clients: 100, classes_per_client: 2}
    batch_size: 50
    val_fraction: 0.1
algorithm:
  class_path: PFedMac
  init_args: {lam: 0.01, inner_steps: 1, inner_lr: 0.1, outer_rate: 0.1, ridge: 0, steps: 10}
trainer:
  max_rounds: 100
  participation: 0.1
  check_val_every_n_rounds: 50

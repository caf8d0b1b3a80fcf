# PFLlib's setting: Fashion-MNIST, 20 clients under Dirichlet(0.1), all in every round. Choose an `--algorithm`.
# Its published figures are the best of 2,000 rounds.
model:
  class_path: CNN
  init_args: {channels: [32, 64], hidden: [512], lr: 0.005}
data:
  class_path: FashionMNIST
  init_args:
    partition:
      class_path: Dirichlet
      init_args: {num_clients: 20, alpha: 0.1, min_size: 40, balance: true}
    merge_splits: true
    test_fraction: 0.25
    batch_size: 10
trainer:
  max_rounds: 2000

# FedRep on CIFAR-10 as the authors' script runs it: 100 clients with 2 classes each, and the mean of the last ten rounds.
model:
  class_path: CNN
data:
  class_path: CIFAR10
  init_args:
    partition:
      class_path: Shards
      init_args: {num_clients: 100, classes_per_client: 2}
    batch_size: 10
    augment: true
algorithm:
  class_path: FedRep
  init_args: {head_epochs: 10, body_epochs: 1}
optimizer:
  class_path: torch.optim.SGD
  init_args: {lr: 0.01, momentum: 0.5, weight_decay: 1.0e-4}
no_decay: [bias]
trainer:
  max_rounds: 100
  participation: 0.1
  test_last_n_rounds: 10

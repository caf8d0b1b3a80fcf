# CIFAR-10, for 100 clients with 2 classes each.
model:
  class_path: CNN
data:
  class_path: CIFAR10
  init_args:
    partition:
      class_path: Shards
      init_args: {num_clients: 100, classes_per_client: 2}
    batch_size: 50

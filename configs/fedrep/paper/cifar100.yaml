# CIFAR-100, for 100 clients with 20 classes each.
model:
  class_path: CNN
  init_args: {channels: [64, 128], hidden: [256, 128], dropout: 0.6}
data:
  class_path: CIFAR100
  init_args:
    partition:
      class_path: Shards
      init_args: {num_clients: 100, classes_per_client: 20}
    batch_size: 50

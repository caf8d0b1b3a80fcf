# Stacked on all.yaml: Fashion-MNIST, cut into 400 clients of five shards each, of which 20 take part. A client has 60
# images to train on, 20 to validate on and 95 to test on.
data:
  class_path: FashionMNIST
  init_args:
    partition:
      class_path: Shards
      init_args: {num_clients: 400, classes_per_client: 5}
    new_clients: 380
    merge_splits: true
    test_fraction: 0.543
    val_fraction: 0.25
    batch_size: 10

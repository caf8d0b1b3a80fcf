# Stacked on all.yaml: FEMNIST, with each of 10 writers as a client.
data:
  class_path: FEMNIST
  init_args:
    partition:
      class_path: Natural
      init_args: {num_clients: 10}
    merge_splits: true
    test_fraction: 0.3
    val_fraction: 0.15
    batch_size: 20

# Stacked on all.yaml: FEMNIST, with each of 100 writers as a client.
data:
  class_path: FEMNIST
  init_args:
    partition:
      class_path: Natural
      init_args: {num_clients: 100}
    invert: true
    batch_size: 10
    val_fraction: 0.1

# Stacked on all.yaml: FEMNIST, with each of 30 writers as a client.
data:
  class_path: FEMNIST
  init_args:
    partition:
      class_path: Natural
      init_args: {num_clients: 30}
    val_fraction: 0.15
    batch_size: 10

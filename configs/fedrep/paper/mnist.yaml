# For `plfed adapt`, after a run's own config: 100 new clients, each with 500 samples of 5 of MNIST's digits.
data:
  class_path: MNIST
  init_args:
    partition:
      class_path: Shards
      init_args: {num_clients: 100, classes_per_client: 5, distinct: true}
    batch_size: 10
samples: 500
epochs: [1, 2, 5, 10]
new_labels: true

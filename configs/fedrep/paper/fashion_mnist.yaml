# Fashion-MNIST, which is not in the paper, as a stand-in for FEMNIST's letters. The new clients are in mnist.yaml.
# Holding out 250 of 400 clients leaves FEMNIST's shape: 150 clients of 150 samples. The step is the authors' script's.
model:
  class_path: MLP
data:
  class_path: FashionMNIST
  init_args:
    partition:
      class_path: Shards
      init_args: {num_clients: 400, classes_per_client: 3}
    new_clients: 250
    batch_size: 10
optimizer:
  init_args: {lr: 0.01}

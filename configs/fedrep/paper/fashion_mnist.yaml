# Fashion-MNIST, which is not in the paper, as a stand-in for FEMNIST's letters. The new clients are in mnist.yaml.
model:
  class_path: MLP
  init_args: {hidden: [512, 256, 64]}
data:
  class_path: FashionMNIST
  init_args:
    partition:
      class_path: Shards
      init_args: {num_clients: 150, classes_per_client: 3}
    batch_size: 10

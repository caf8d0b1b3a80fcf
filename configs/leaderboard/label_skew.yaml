# Stacked on all.yaml: Fashion-MNIST on 100 clients of unequal sizes, whose classes follow Dirichlet(0.3).
data:
  class_path: FashionMNIST
  init_args:
    partition:
      class_path: Dirichlet
      init_args: {num_clients: 100, alpha: 0.3}
    batch_size: 50
    val_fraction: 0.1

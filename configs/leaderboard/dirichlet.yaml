# Stacked on shards.yaml: the same study on 100 clients of unequal sizes, whose classes follow Dirichlet(0.3).
data:
  init_args:
    partition:
      class_path: Dirichlet
      init_args: {num_clients: 100, alpha: 0.3}

# FPFC on its authors' synthetic scenario S1: 100 clients in four clusters, and ten full-batch steps a round.
model:
  class_path: Linear
data:
  class_path: SyntheticClusters
  init_args: {num_clients: 100, num_clusters: 4, batch_size: null}
algorithm:
  class_path: FPFC
  init_args: {lam: 0.6, a: 3.7, xi: 1.0e-3, rho: 1.0, threshold: 0.1, steps: 10}
optimizer:
  class_path: torch.optim.SGD
  init_args: {lr: 0.1}
trainer:
  max_rounds: 2000
  participation: 0.3
  seed: 1

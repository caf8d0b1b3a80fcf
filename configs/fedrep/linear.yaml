# Linear FedRep as in the paper's Figure 3: d = 10, k = 2, and 100 clients with 5 samples each, a tenth of them a round.
# metrics.csv follows the principal-angle distance to the true representation.
model:
  class_path: Linear
  init_args: {rank: 2, bias: false}
data:
  class_path: SyntheticLinear
  init_args: {num_clients: 100, num_features: 10, rank: 2, train_samples: 5, batch_size: 5}
algorithm:
  class_path: LinearFedRep
  init_args: {init: moments}
optimizer:
  class_path: torch.optim.SGD
  init_args: {lr: 0.1}
trainer:
  max_rounds: 200
  participation: 0.1

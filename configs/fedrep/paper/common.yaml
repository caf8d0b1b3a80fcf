# The FedRep paper's own setting. Stack a data set's file on it, and for `plfed compare` a table's or a figure's.
# The paper gives neither the learning rate nor the head's epochs: 0.1 is untuned, and 10 is from the authors' script.
algorithm:
  class_path: FedRep
  init_args: {head_epochs: 10, body_epochs: 1}
optimizer:
  class_path: torch.optim.SGD
  init_args: {lr: 0.1, momentum: 0.5}
trainer:
  max_rounds: 200
  participation: 0.1
  test_last_n_rounds: 10

# Figure 6: the methods whose representations new clients fit a head on, with `plfed adapt`.
algorithms:
  - FedRep
  - FedAvg: {epochs: 10}
  - {algorithm: {class_path: PerFedAvg, init_args: {epochs: 10}}, optimizer: {init_args: {momentum: 0}}}
  - {algorithm: LGFedAvg, model: {init_args: {head_layers: 2}}}
  # Two controls that the paper lacks: a body that gets as many steps as FedAvg's, and one that gets none.
  - {name: FedRep body 10, algorithm: {class_path: FedRep, init_args: {body_epochs: 10}}}
  - {name: Untrained, algorithm: FedRep, trainer: {max_rounds: 0, test_last_n_rounds: 0}}

# Figure 6: the methods whose representations new clients fit a head on, with `plfed adapt`.
algorithms:
  - FedRep
  - FedAvg: {epochs: 10}
  - PerFedAvg: {epochs: 10}
  - {algorithm: LGFedAvg, model: {init_args: {head_layers: 2}}}
  - {name: Untrained, algorithm: FedRep, trainer: {max_rounds: 0, test_last_n_rounds: 0}}  # A control of plfed's.

# Figure 6: the methods whose representations new clients fit a head on, with `plfed adapt`.
algorithms:
  - FedRep
  - FedAvg: {epochs: 10}
  - PerFedAvg: {epochs: 10}
  - {algorithm: LGFedAvg, model: {init_args: {head_layers: 2}}}

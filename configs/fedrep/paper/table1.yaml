# The columns of Table 1, whose GD-GD is FedPer and whose FedAvg takes ten epochs, and two more baselines.
algorithms:
  - FedRep
  - FedPer
  - FedAvg: {epochs: 10}
  - FedMTL
  - {algorithm: LGFedAvg, model: {init_args: {head_layers: 2}}}
  - Local
  - FedAvg: {epochs: 1}
  - FedAvgFT

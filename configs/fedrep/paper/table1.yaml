# The columns of Table 1, whose GD-GD is FedPer and whose FedAvg takes ten epochs, and two more baselines.
algorithms:
  - FedRep
  - FedPer
  - FedAvg: {epochs: 10}
  - FedMTL
  - {algorithm: LGFedAvg, model: {init_args: {head_layers: 2}}}
  # Alone, a client trains in every round. At the common learning rate of 0.1 it diverges on CIFAR-10.
  - {algorithm: {class_path: Local, init_args: {everyone: true}}, optimizer: {init_args: {lr: 0.03}}}
  - FedAvg: {epochs: 1}
  - FedAvgFT

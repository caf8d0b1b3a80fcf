# Figure 5: more local epochs, which under FedRep are the head's.
algorithms:
  - FedRep: {head_epochs: 1}
  - FedRep: {head_epochs: 10}
  - FedRep: {head_epochs: 20}
  - FedRep: {head_epochs: 40}
  - FedAvg: {epochs: 1}
  - FedAvg: {epochs: 10}
  - FedAvg: {epochs: 20}
  - FedAvg: {epochs: 40}

# For `plfed compare`: every classification algorithm, each with the same four learning rates to choose from. Stack
# label_skew.yaml, writers.yaml or hospitals.yaml on it. The other arguments are those of the files in fashion_mnist/.
model:
  class_path: MLP
optimizer:
  class_path: torch.optim.SGD
trainer:
  max_rounds: 100
  participation: 0.1
  check_val_every_n_rounds: 100
  enable_checkpointing: false
seeds: [0]
search:
  optimizer.lr: [0.01, 0.03, 0.1, 0.3]
  PFedMac.inner_lr: [0.01, 0.03, 0.1, 0.3]
trials: 4
algorithms:
  # The baselines
  - Local
  - {algorithm: Pooled, trainer: &everyone {max_rounds: 20, participation: 1.0}}
  # One model for everyone
  - FedAvg
  - FedProx: {mu: 0.1}
  - {algorithm: {class_path: FedDyn, init_args: {mu: 0.1}}, trainer: {gradient_clip_val: 10}}
  - SCAFFOLD
  - {algorithm: {class_path: ProxSkip, init_args: {p: 0.2}}, trainer: *everyone}
  - FedNova
  - QFedAvg: {q: 0.1}
  - FedLC: {tau: 1.0}
  - MOON: {mu: 1.0, tau: 0.5}
  # One model, then adapted
  - FedAvgFT: {finetune_epochs: 10, finetune_part: head}
  - FedBABU: {finetune_epochs: 10, finetune_part: head}
  - PerFedAvg: {inner_lr: 0.01, steps: 10}
  - FedALA
  - KNNPer: {neighbours: 5}
  # A shared part and a private part
  - FedPer
  - {algorithm: LGFedAvg, model: {init_args: {head_layers: 2}}}
  - {algorithm: {class_path: FedBN, init_args: {refresh_statistics: true}}, model: {init_args: {batch_norm: true}}}
  - FedRep: {head_epochs: 5, body_epochs: 1}
  - FedRoD
  - {algorithm: FENDA, model: {class_path: FENDAModel}}
  - {algorithm: {class_path: GPFL, init_args: {lam: 0.01, mu: 0.1}}, model: {class_path: GPFLModel}}
  - {algorithm: {class_path: FedCP, init_args: {lam: 0.1}}, model: {class_path: FedCPModel}}
  # Statistics of each class
  - FedProto: {lam: 1.0}
  - FD: {lam: 1.0}
  - FedTGP: {lam: 2.0}
  - FedPAC: {lam: 1.0}
  - FedGH: {server_lr: 0.01}
  - algorithm: {class_path: FedCR, init_args: {kl_weight: 1.0e-4, samples: 5}}
    model: {class_path: GaussianModel, init_args: {width: 32}}
    trainer: {gradient_clip_val: 10}
  # A whole model for each client
  - Ditto: {mu: 0.1}
  - MRMTL: {lam: 0.1}
  - APFL: {alpha: 0.75, adaptive: false}
  - PFedMe: {lam: 15, inner_steps: 3, inner_lr: 0.03, server_lr: 2, steps: 5}
  - PFedMac: {lam: 0.01, inner_steps: 1, outer_rate: 0.1, ridge: 0, steps: 10}
  - {algorithm: {class_path: L2SGD, init_args: {lam: 0.5, p: 0.2}}, trainer: *everyone}
  - FML: {alpha: 0.5, beta: 0.5}
  - {algorithm: FedKD, model: {class_path: FedKDModel}}
  - {algorithm: FedMRL, model: {class_path: FedMRLModel}}
  - PFedHN: {hidden: [100, 100, 20, 20], steps: 10}
  # Clusters and mixtures
  - IFCA: {clusters: 4}
  - {algorithm: {class_path: CFL, init_args: {eps1: 0.4, eps2: 0.5, warmup_rounds: 2}}, trainer: *everyone}
  - FPFC: {lam: 0.1, part: head}
  - FedEM: {components: 3}
  - FedAMP: {lam: 0.001, alpha: 0.01, sigma: 1.0}
  - FedFomo: {models: 5}
  - FedMTL: {gamma: 0.001}

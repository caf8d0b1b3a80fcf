# For `plfed compare`: every algorithm that classifies, with three seeds and four tries each. Stack label_skew.yaml,
# hospitals.yaml or writers.yaml on it. The sizes are small, so that one core is enough.
model: &mlp
  class_path: plfed.models.MLP
  init_args: {hidden: [32]}
optimizer:
  class_path: torch.optim.SGD
trainer:
  max_rounds: 75
  participation: 1.0
  check_val_every_n_rounds: 75
  enable_checkpointing: false
seeds: [0, 1, 2]
# Four learning rates, or two rates with two values of the algorithm's own setting.
grid: {
  optimizer.lr: [0.02, 0.05, 0.1, 0.2],
  FedProx.mu: [0.01, 0.1], FedProx.optimizer.lr: &two [0.05, 0.2],
  FedDyn.mu: [0.01, 0.1], FedDyn.optimizer.lr: *two,
  QFedAvg.q: [0.01, 0.1], QFedAvg.optimizer.lr: *two,
  FedLC.tau: [0.1, 1.0], FedLC.optimizer.lr: *two,
  MOON.mu: [0.1, 1.0], MOON.optimizer.lr: *two,
  PerFedAvg.inner_lr: [0.01, 0.05], PerFedAvg.optimizer.lr: *two,
  GPFL.lam: [0.01, 0.1], GPFL.optimizer.lr: *two,
  FedCP.lam: [0.1, 1.0], FedCP.optimizer.lr: *two,
  FedProto.lam: [0.1, 1.0], FedProto.optimizer.lr: *two,
  FedTGP.lam: [0.2, 2.0], FedTGP.optimizer.lr: *two,
  FD.lam: [0.1, 1.0], FD.optimizer.lr: *two,
  FedPAC.lam: [0.1, 1.0], FedPAC.optimizer.lr: *two,
  FedGH.server_lr: [0.01, 0.1], FedGH.optimizer.lr: *two,
  FedCR.kl_weight: [1.0e-4, 1.0e-3], FedCR.optimizer.lr: *two,
  Ditto.mu: [0.1, 1.0], Ditto.optimizer.lr: *two,
  MRMTL.lam: [0.01, 0.1], MRMTL.optimizer.lr: *two,
  APFL.alpha: [0.25, 0.75], APFL.optimizer.lr: *two,
  PFedMe.lam: [1.0, 5.0], PFedMe.optimizer.lr: *two,
  PFedMac.lam: [0.01, 0.1], PFedMac.inner_lr: *two, PFedMac.optimizer.lr: [0.1],
  L2SGD.lam: [0.01, 0.1], L2SGD.optimizer.lr: *two,
  FML.alpha: [0.5, 0.9], FML.optimizer.lr: *two,
  PFedHN.server_lr: [0.01, 0.05], PFedHN.optimizer.lr: *two,
  FPFC.lam: [0.1, 0.6], FPFC.optimizer.lr: *two,
  FedAMP.lam: [0.001, 0.01], FedAMP.optimizer.lr: *two,
  FedMTL.gamma: [1.0e-4, 1.0e-3], FedMTL.optimizer.lr: *two,
}
algorithms:
  # The baselines
  - Local: {epochs: 2}
  - Pooled
  # One model for everyone
  - FedAvg
  - FedProx
  - {algorithm: FedDyn, trainer: {gradient_clip_val: 10}}
  - SCAFFOLD
  - ProxSkip
  - FedNova
  - QFedAvg
  - FedLC
  - MOON
  # One model, then adapted
  - FedAvgFT
  - FedBABU
  - PerFedAvg
  - FedALA
  - KNNPer
  # A shared part and a private part
  - FedPer
  - LGFedAvg
  - {algorithm: FedBN, model: {init_args: {batch_norm: true}}}
  - FedRep: {head_epochs: 3}
  - FedRoD
  - {algorithm: FENDA, model: {class_path: FENDAModel, init_args: {body: *mlp}}}
  - {algorithm: GPFL, model: {class_path: GPFLModel, init_args: {body: *mlp}}}
  - {algorithm: FedCP, model: {class_path: FedCPModel, init_args: {body: *mlp}}}
  # Statistics of each class
  - FedProto
  - FedTGP: {server_epochs: 10}
  - FD
  - FedPAC
  - FedGH
  - algorithm: {class_path: FedCR, init_args: {samples: 5}}
    model: {class_path: GaussianModel, init_args: {body: *mlp, width: 32}}
    trainer: {gradient_clip_val: 10}
  # A whole model for each client
  - Ditto
  - MRMTL
  - APFL
  - PFedMe: {inner_steps: 2, inner_lr: 0.05, steps: 6}
  - PFedMac: {inner_steps: 1, steps: 10}
  - L2SGD
  - FML
  - {algorithm: FedKD, model: {class_path: FedKDModel, init_args: {body: *mlp}}}
  - {algorithm: FedMRL, model: {class_path: FedMRLModel, init_args: {body: *mlp}}}
  - PFedHN: {hidden: [20, 20], steps: 10}
  # Clusters and mixtures
  - IFCA: {clusters: 3}
  - CFL: {warmup_rounds: 10}
  - FPFC: {part: head}
  - FedEM
  - FedAMP
  - FedFomo: {models: 3}
  - FedMTL

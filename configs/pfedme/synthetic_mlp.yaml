# For `plfed compare`: pFedMe's Table 1 on Synthetic(0.5, 0.5) with an MLP, and its authors' settings.
# Seed 0 gives their clients, and any other seed is another data set.
model:
  class_path: MLP
  init_args: {hidden: [20]}
data:
  class_path: Synthetic
  init_args: {alpha: 0.5, beta: 0.5, batch_size: 20}
optimizer:
  class_path: torch.optim.SGD
  init_args: {lr: 0.03}
trainer:
  max_rounds: 600
  participation: 0.1
seeds: [0]
algorithms:
  - FedAvg: {steps: 20}
  - algorithm: {class_path: PerFedAvg, init_args: {inner_lr: 0.01, steps: 20}}
    optimizer: {init_args: {lr: 0.001}}
  - algorithm: {class_path: PFedMe, init_args: {lam: 30, inner_lr: 0.01, inner_steps: 5, server_lr: 2, steps: 20}}
    optimizer: {init_args: {lr: 0.01}}

# For `plfed compare`: FedAvg on Fashion-MNIST with each compressor. No setting is tuned.
model:
  class_path: MLP
  init_args: {hidden: [32], lr: 0.05}
data:
  class_path: FashionMNIST
  init_args:
    partition:
      class_path: Dirichlet
      init_args: {num_clients: 50, alpha: 1.0}
    batch_size: 50
    val_fraction: 0.1
trainer:
  max_rounds: 50
  participation: 0.2
  check_val_every_n_rounds: 2
  enable_checkpointing: false
seeds: [0, 1]
algorithms:
  - {name: Whole, algorithm: FedAvg}
  - {name: QSGD, algorithm: FedAvg, trainer: {compression: {class_path: QSGD, init_args: {levels: 7, block_size: 512}}}}
  - {name: Rand-k 10%, algorithm: FedAvg, trainer: {compression: {class_path: RandK, init_args: {fraction: 0.1}}}}
  - {name: Sign, algorithm: FedAvg, trainer: {compression: {class_path: Sign}}}
  - {name: Top-k 1%, algorithm: FedAvg, trainer: {compression: {class_path: TopK, init_args: {fraction: 0.01}}}}
  - name: Top-k 1% without feedback
    algorithm: FedAvg
    trainer: {compression: {class_path: TopK, init_args: {fraction: 0.01, error_feedback: false}}}

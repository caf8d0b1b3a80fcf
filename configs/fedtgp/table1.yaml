# For `plfed compare`: Table 1 of FedTGP (Zhang et al., 2024), on CIFAR-10 with eight architectures.
# NOT RUN: it needs a GPU. The paper has LGFedAvg 84.55, FML 85.88, FedKD 86.45, FD 86.01, FedProto 82.07, FedTGP 88.15.
# The 75/25 split is assumed from the authors' library. That reports the best test round, and this config the last.
model:
  class_path: ModelGroup
  init_args:
    members:
      - &cnn {class_path: CNN, init_args: {channels: [32, 64], hidden: [512]}}
      - {class_path: TorchvisionModel, init_args: {name: googlenet}}
      - {class_path: TorchvisionModel, init_args: {name: mobilenet_v2}}
      - {class_path: TorchvisionModel, init_args: {name: resnet18}}
      - {class_path: TorchvisionModel, init_args: {name: resnet34}}
      - {class_path: TorchvisionModel, init_args: {name: resnet50}}
      - {class_path: TorchvisionModel, init_args: {name: resnet101}}
      - {class_path: TorchvisionModel, init_args: {name: resnet152}}
    features: 512
    shared: *cnn
    lr: 0.01
data:
  class_path: CIFAR10
  init_args:
    partition:
      class_path: Dirichlet
      init_args: {num_clients: 20, alpha: 0.1, balance: true}
    merge_splits: true
    test_fraction: 0.25
    batch_size: 10
trainer:
  max_rounds: 1000
algorithms:
  - LGFedAvg
  - FML
  - FedKD: {ramp_rounds: 1000}
  - FD: {distance: mse}
  - FedProto: {lam: 10}
  - FedTGP: {lam: 10, server_lr: 0.01, server_batch_size: 10}

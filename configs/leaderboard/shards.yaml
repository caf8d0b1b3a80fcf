# For `plfed compare`: every classification algorithm on Fashion-MNIST, with 100 clients of 2 classes each.
data:
  class_path: FashionMNIST
  init_args:
    partition:
      class_path: Shards
      init_args: {num_clients: 100, classes_per_client: 2}
    batch_size: 50
    val_fraction: 0.1
trainer:
  enable_checkpointing: false
seeds: [0, 1, 2]
algorithms:
  - fashion_mnist/local.yaml
  - fashion_mnist/fedavg.yaml
  - fashion_mnist/fedprox.yaml
  - fashion_mnist/feddyn.yaml
  - fashion_mnist/scaffold.yaml
  - fashion_mnist/proxskip.yaml
  - fashion_mnist/fedavg_ft.yaml
  - fashion_mnist/fedbabu.yaml
  - fashion_mnist/per_fedavg.yaml
  - fashion_mnist/fedper.yaml
  - fashion_mnist/fedrep.yaml
  - fashion_mnist/lg_fedavg.yaml
  - fashion_mnist/fedbn.yaml
  - fashion_mnist/fedcr.yaml
  - fashion_mnist/ditto.yaml
  - fashion_mnist/apfl.yaml
  - fashion_mnist/pfedme.yaml
  - fashion_mnist/pfedmac.yaml
  - fashion_mnist/l2sgd.yaml
  - fashion_mnist/fedmtl.yaml
  - fashion_mnist/fpfc.yaml

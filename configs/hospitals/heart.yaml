# For `plfed compare`: should four hospitals federate to predict heart disease? docs/examples/hospitals.py makes the
# table from the UCI files. Each algorithm tries eight settings in each of five folds.
data:
  class_path: Table
  init_args:
    path: heart.csv
    client_column: hospital
    label_column: disease
    ignore_columns: [split]
    categorical_columns: [cp, restecg]
    stratify: true
    val_fraction: 0.25
    batch_size: 32
model:
  class_path: MLP
  init_args: {hidden: [16], metrics: [accuracy, auroc]}
trainer:
  max_rounds: 20
  check_val_every_n_rounds: 2
algorithms:
  - Local
  - Pooled
  - FedAvg
  - FedAvgFT: {finetune_epochs: 5}
  - FedRep: {head_epochs: 2}
  - Ditto
  - algorithm: FENDA
    model:
      class_path: FENDAModel
      init_args:
        body: {class_path: plfed.models.MLP, init_args: {hidden: [8]}}
        metrics: [accuracy, auroc]
metric: [accuracy, auroc]
folds: 5
select: best
search:
  model.lr: {low: 0.01, high: 3, log: true}
  Ditto.mu: {low: 0.01, high: 3, log: true}
trials: 8

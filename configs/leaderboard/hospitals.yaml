# Stacked on all.yaml: four hospitals, all in every round. docs/examples/hospitals.py makes the table.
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
trainer:
  max_rounds: 20
  participation: 1.0
folds: 3

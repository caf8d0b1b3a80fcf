# Stacked on all.yaml: four hospitals. docs/examples/hospitals.py makes the table, and each seed splits it anew.
data:
  class_path: Table
  init_args:
    path: heart.csv
    client_column: hospital
    label_column: disease
    ignore_columns: [split]
    categorical_columns: [cp, restecg]
    stratify: true
    test_fraction: 0.34
    val_fraction: 0.25
    batch_size: 32

# FedIT: A, B and the task head are all averaged.
# Give the data on top, as docs/pretrained.md shows.
model:
  class_path: TransformersModel
  init_args:
    name: distilbert/distilbert-base-uncased
    lora_rank: 8
algorithm:
  class_path: FedAvg

# FFA-LoRA: A stays at its random start, and B and the task head are averaged.
# Give the data on top, as docs/pretrained.md shows.
model:
  class_path: TransformersModel
  init_args:
    name: distilbert/distilbert-base-uncased
    lora_rank: 8
    freeze_lora_a: true
algorithm:
  class_path: FedAvg

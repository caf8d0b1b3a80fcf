# FedSA-LoRA: A is averaged, and each client keeps B and the task head.
# Give the data on top, as docs/pretrained.md shows.
model:
  class_path: TransformersModel
  init_args:
    name: distilbert/distilbert-base-uncased
    lora_rank: 8
    personal: lora_b
algorithm:
  class_path: FedPer

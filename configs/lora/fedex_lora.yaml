# FedEx-LoRA: FedIT, with the error of averaging the factors added to the frozen weights.
# Give the data on top, as docs/pretrained.md shows.
model:
  class_path: TransformersModel
  init_args:
    name: distilbert/distilbert-base-uncased
    lora_rank: 8
algorithm:
  class_path: FedExLoRA

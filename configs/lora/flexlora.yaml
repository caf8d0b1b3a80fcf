# FlexLoRA: the mean of what the adapters add, cut to each client's rank, as in --model.lora_rank '{a: 4, b: 16}'.
# Give the data on top, as docs/pretrained.md shows.
model:
  class_path: TransformersModel
  init_args:
    name: distilbert/distilbert-base-uncased
    lora_rank: 8
algorithm:
  class_path: FlexLoRA

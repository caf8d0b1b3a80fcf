# FedDPA-T: a shared adapter and a personal one, whose outputs are mixed.
# Give the data on top, as docs/pretrained.md shows.
model:
  class_path: TransformersModel
  init_args:
    name: distilbert/distilbert-base-uncased
    lora_rank: 8
    personal: adapter
algorithm:
  class_path: FedDPA

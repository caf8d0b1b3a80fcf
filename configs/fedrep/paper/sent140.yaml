# Sentiment140, for 183 authors with at least 50 tweets. Give 300-dimensional GloVe vectors as `--data.vectors`.
# The paper does not state the network's sizes.
model:
  class_path: LSTM
  init_args: {hidden: [128]}
data:
  class_path: Sent140
  init_args:
    partition:
      class_path: Natural
      init_args: {num_clients: 183, min_samples: 50}
    batch_size: 4

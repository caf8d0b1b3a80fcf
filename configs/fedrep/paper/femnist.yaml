# Ten of FEMNIST's letters, for 150 clients. Another 100 hold digits, and are the new clients of Figures 6 and 8.
model:
  class_path: MLP
  init_args: {hidden: [512, 256, 64]}
data:
  class_path: FEMNISTLetters
  init_args: {batch_size: 10, new_clients: 100, invert: true}

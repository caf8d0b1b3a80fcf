"""Local steps: batches are loaded, an executor gives their gradients, and an optimizer applies them."""

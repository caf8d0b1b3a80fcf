"""Local steps: batches are loaded, and a learner trains on them."""

"""What a trained federation is worth: each client's model, its scores, and new clients."""

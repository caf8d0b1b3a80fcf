"""The local training loop, and the ways in which it takes a step."""

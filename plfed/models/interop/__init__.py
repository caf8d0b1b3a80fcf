"""What a network from Transformers or PEFT needs of whichever client module wraps it."""

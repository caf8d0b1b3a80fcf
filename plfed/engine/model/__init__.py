"""The user's module as flat weights: their layout, how they are bound to it, and their precision."""

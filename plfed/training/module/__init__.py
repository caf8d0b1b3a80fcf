"""The user's module as the engine sees it: its tensors, its attributes and its trainer."""

"""Helpers for any dataset of samples: its loaders, labels and fingerprint."""

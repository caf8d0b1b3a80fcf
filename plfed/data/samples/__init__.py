"""Helpers for any dataset of samples: its loaders, labels, folds and fingerprint."""

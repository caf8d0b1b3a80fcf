"""Helpers for any dataset of samples: its batches, tensors, labels, folds and fingerprint."""

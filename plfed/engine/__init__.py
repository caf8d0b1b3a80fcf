"""Runs an algorithm's text on clients: weights, executors, precision, client state and ranks."""

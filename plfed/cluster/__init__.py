"""Launching ranks, and living with schedulers."""

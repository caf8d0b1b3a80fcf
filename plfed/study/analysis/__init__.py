"""Reads finished runs back, chooses settings and compares algorithms."""

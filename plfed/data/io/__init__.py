"""Turns files into text, arrays and tables."""

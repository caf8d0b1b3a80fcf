"""Lays a study's runs out, and trains and scores them."""

"""A study's tables, and its page."""

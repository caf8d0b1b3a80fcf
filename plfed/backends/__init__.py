"""Where each client lives, and how a request reaches it."""

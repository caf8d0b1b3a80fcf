"""The server's half of a run. It holds no data and no module."""

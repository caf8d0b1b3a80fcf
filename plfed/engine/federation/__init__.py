"""A round: the server's exchanges with cohorts of clients, and what both keep between rounds."""

"""What the server and the sites both speak of: weights, work, messages and the halves of an algorithm."""

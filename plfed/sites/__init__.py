"""A federation of real sites: each is a process of its own, with its own data and run folder."""

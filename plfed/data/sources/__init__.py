"""The built-in data modules, one file for each kind of data."""

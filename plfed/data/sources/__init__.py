"""The built-in data modules, one file for each format or data set."""

"""Some clients' data and records, and the cohorts that are made of them."""

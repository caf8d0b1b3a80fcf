"""Batching rules: how an operation runs for a cohort at once, where ``vmap``'s own way is missing, wrong or slow."""

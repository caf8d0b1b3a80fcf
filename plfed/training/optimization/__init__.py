"""The module's optimizer and schedulers, applied to the rows of a cohort."""

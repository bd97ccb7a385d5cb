"""Hyperparameter search: its space, sampler, early stopping and state. `captionry_jobs.search` runs the trials."""

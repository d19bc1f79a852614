"""Hyperparameter search: what to try next, and the record of what was tried."""

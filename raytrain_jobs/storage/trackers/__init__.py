"""Copies of a run's history in experiment trackers."""

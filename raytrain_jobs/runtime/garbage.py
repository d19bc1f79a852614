"""Full garbage collections find nothing while torch and Ray load, and take a quarter of that time."""

THRESHOLDS = (700, 10, 1000)
"""For the processes that this package starts. Python's own are (700, 10, 10)."""

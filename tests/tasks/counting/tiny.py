"""Further counting jobs for the suite that every model joins."""

JOBS = {}
"""By name: a function from the data's folder to the job."""
DATA = {}
"""By name: a function that writes the data into a folder."""
LEARNED = {}
"""By name: the steps to take, and a test of the metrics and the data's folder."""

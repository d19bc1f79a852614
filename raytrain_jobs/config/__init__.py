"""From a job file to a checked, typed Job."""

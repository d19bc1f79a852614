"""Run folders and data, on a disk or in a bucket."""

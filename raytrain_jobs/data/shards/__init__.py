"""Parquet and WebDataset shards, read in place: a block of rows at a time, through the cache."""

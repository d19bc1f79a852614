"""Counting's own formats. Every module here is imported, and registers its readers."""

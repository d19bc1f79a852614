"""Formats that hold shapes. Every module here is imported, and registers its readers."""

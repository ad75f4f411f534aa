"""Combining ranks."""

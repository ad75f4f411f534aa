"""Measurements on finished runs and on packs."""

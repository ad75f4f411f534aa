"""Packs, transforms and loaders."""

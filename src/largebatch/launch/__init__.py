"""From specs to running processes."""

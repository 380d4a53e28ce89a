"""Checks and repairs the archive."""

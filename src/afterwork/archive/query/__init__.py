"""Reads jobs, live or in any tier."""

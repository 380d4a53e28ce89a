"""How archived jobs are stored."""

"""Everything that destroys jobs, and what guards against it."""

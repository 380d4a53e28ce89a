"""Settings and policies, and how they are loaded."""

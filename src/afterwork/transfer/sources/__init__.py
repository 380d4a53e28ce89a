"""Takes finished jobs straight from other queues' tables."""

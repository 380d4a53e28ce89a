"""The SQL for other queues' tables."""

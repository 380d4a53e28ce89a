"""`app.plans`: bulk changes that are previewed, then confirmed once, and that any process can follow."""

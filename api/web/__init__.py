"""The lineage browser: its files, and the routes that only it needs."""

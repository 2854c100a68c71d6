"""What stands behind the public classes: an endpoint's life cycle, the shared pool, dialling and exit."""

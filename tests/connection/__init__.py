"""What is particular to the blocking `Connection`."""

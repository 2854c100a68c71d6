"""Fast, reliable messages between Python processes."""

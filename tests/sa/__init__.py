"""Path queries to an InfiniBand subnet administrator."""

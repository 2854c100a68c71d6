"""The `burstwire` command."""

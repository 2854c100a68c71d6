"""An endpoint's addresses and limits."""

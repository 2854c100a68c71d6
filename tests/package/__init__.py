"""The package as a whole: its public names, its imports and its examples."""

"""The README and the manual: their examples run, and their links lead somewhere."""

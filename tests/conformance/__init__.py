"""One suite for the whole API and its promises, run on every transport and face."""

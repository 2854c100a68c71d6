"""The tests that need torch: `make test-torch`."""

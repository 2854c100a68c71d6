"""The current build beside each release: they talk to each other, and nothing public is gone."""

"""Whole endpoints in virtual time. `docs/simulation.md` describes the method."""

"""Whole endpoints in virtual time. `docs/internals/simulation.md` describes the method."""

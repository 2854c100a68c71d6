"""Fixtures and harnesses shared by the tests and the benchmarks."""

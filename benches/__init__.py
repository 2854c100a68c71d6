"""Benchmarks: `pytest benches` times burstwire alone, `python -m benches.compare` beside its peers."""

"""Groups of real processes and threads. `tests/simulation/test_groups.py` has them in virtual time."""

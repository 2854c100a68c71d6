"""What is particular to one transport. Verbs has its tests in `tests/rdma`."""

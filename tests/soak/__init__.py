"""Long runs of mixed traffic, with loss and killed peers."""

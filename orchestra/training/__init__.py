"""Internal: the `Trainer`, and the one loop."""

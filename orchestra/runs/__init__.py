"""Internal: reading a run without its code or its model."""

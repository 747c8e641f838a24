"""Internal: the `orchestra` command."""

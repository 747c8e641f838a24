"""Runs row-by-row work on threads or processes, in chunks that come back in order."""

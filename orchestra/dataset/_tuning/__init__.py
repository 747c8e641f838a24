"""The profiler and autotune. No result depends on either."""

"""Internal: the append-only log of a run, its writer and its reader."""

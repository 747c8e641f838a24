"""`rank_invariant`: a step that gives the same bits on any number of ranks."""

"""Internal: the arguments, the state and its fold, and what the layers above share."""

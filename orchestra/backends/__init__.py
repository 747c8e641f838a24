"""Internal: the maths of a step, for each kind of model, behind one protocol."""

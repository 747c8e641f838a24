"""How training talks back to a pipeline: dataset callbacks, their signals, and knobs."""

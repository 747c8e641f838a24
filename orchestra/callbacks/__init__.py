"""Internal: `TrainerCallback`, the built-in callbacks, and their adapter to the bus."""

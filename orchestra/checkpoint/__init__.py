"""Internal: checkpoints that commit atomically, are verified on loading and hold no pickle."""

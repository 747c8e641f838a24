"""The backend for a `torch.nn.Module`. Only a run that has such a model imports it."""

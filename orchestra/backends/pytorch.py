"""What other packages use of the torch backend. Importing this loads torch."""

from orchestra.backends._torch.backend import TorchBackend
from orchestra.backends._torch.device import read
from orchestra.backends._torch.outputs import no_loss, to_numpy

__all__ = ["TorchBackend", "no_loss", "read", "to_numpy"]

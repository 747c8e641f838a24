"""The built-in job's model for callbacks that are written for torch."""

from torch import Tensor, nn

_HIDDEN = 4


class TinyClassifier(nn.Module):
    """Has what callbacks act on: several layers, running statistics and dropout."""

    def __init__(self, features: int, classes: int) -> None:
        super().__init__()
        self.backbone = nn.Sequential(
            nn.Linear(features, _HIDDEN),
            nn.Unflatten(1, (1, _HIDDEN)),  # as one channel, so a batch of one row has a variance
            nn.BatchNorm1d(1),
            nn.Flatten(),
            nn.Tanh(),
            nn.Dropout(0.2),
        )
        self.head = nn.Linear(_HIDDEN, classes)

    def forward(self, x: Tensor, labels: Tensor) -> dict[str, Tensor]:
        logits = self.head(self.backbone(x.float()))
        return {"loss": nn.functional.cross_entropy(logits, labels), "logits": logits}

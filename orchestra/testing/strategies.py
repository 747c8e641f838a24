"""Hypothesis strategies. A later release may draw more kinds of values from each."""

from orchestra.testing._arguments import training_arguments
from orchestra.testing._histories import event_histories
from orchestra.testing._pipelines import Pipeline, pipelines

__all__ = ["Pipeline", "event_histories", "pipelines", "training_arguments"]

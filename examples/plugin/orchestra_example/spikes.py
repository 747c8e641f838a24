"""`callbacks=["spikes"]` journals each step whose loss is far above the recent ones."""

import orchestra


@orchestra.event("example.spike")
class Spike:
    step: int
    loss: float
    usual: float


@orchestra.register_callback("spikes")
class SpikeWatcher(orchestra.TrainerCallback, orchestra.ExportableState):
    def __init__(self, factor=5.0):
        self.factor = factor
        self.usual = None

    def on_step_end(self, args, state, control, loss, bus, **kwargs):
        if self.usual is None:
            self.usual = loss
        elif loss > self.factor * self.usual:
            bus.publish(Spike(state.global_step, loss, self.usual))
        else:
            self.usual += 0.1 * (loss - self.usual)

    def state(self):
        return {"args": {"factor": self.factor}, "attributes": {"usual": self.usual}}

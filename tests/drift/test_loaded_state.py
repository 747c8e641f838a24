"""What a resume loads equals what was saved, whatever the optimiser, the layout or the dtype."""

import pytest
import torch
from torch import nn
from torch.nn.utils import parametrizations, prune

from orchestra import TrainerCallback
from orchestra.errors import DivergenceError
from tests.drift.jobs import Net, assert_resumes_exactly, attempt, trainer_of, verdicts
from tests.support.toys import on


class Convolving(nn.Module):
    def __init__(self):
        super().__init__()
        self.convolution = nn.Conv2d(2, 8, 2)

    def forward(self, x):
        return self.convolution(x.reshape(-1, 2, 2, 2)).flatten(1)


@pytest.mark.parametrize("optim", ["adamw_torch_fused", "adamw_torch"])
def test_moments_keep_their_strides(warnings_logged, optim):
    def build(folder):
        model = Net(Convolving()).to(memory_format=torch.channels_last)
        return trainer_of(folder, model, arguments={"optim": optim})

    assert_resumes_exactly(build, warnings_logged)


@pytest.mark.filterwarnings("ignore")
def test_quantisation_aware_training_whose_buffers_grow(warnings_logged):
    def build(folder):
        model = Net()
        model.qconfig = torch.ao.quantization.get_default_qat_qconfig("x86")
        return trainer_of(folder, torch.ao.quantization.prepare_qat(model))

    assert_resumes_exactly(build, warnings_logged)


def test_a_compiled_model_gets_the_same_kernel_after_a_resume(warnings_logged):
    def backend(graph, inputs):
        """Its static and its dynamic kernels differ, as Inductor's do in their rounding."""
        scale = 1.001 if any(isinstance(each, torch.SymInt) for each in inputs) else 1.0
        return lambda *args: [each * scale for each in graph(*args)]

    name = f"differing_{id(backend)}"
    torch._dynamo.register_backend(backend, name=name)

    def build(folder):
        torch.compiler.reset()
        arguments = {"torch_compile": True, "torch_compile_backend": name, "save_steps": 6}
        return trainer_of(folder, arguments={**arguments, "per_device_train_batch_size": 7})

    assert_resumes_exactly(build, warnings_logged, crashes=(8,))


OPTIMIZERS = ["Adafactor", "Adagrad", "Adamax", "ASGD", "NAdam", "RAdam", "RMSprop", "Rprop"]


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float64])
@pytest.mark.parametrize("name", OPTIMIZERS)
def test_optimisers_in_each_dtype(warnings_logged, name, dtype):
    def build(folder):
        model = Net().to(dtype)
        optimizer = getattr(torch.optim, name)(model.parameters(), lr=0.01)
        return trainer_of(folder, model, optimizers=(optimizer, None))

    assert_resumes_exactly(build, warnings_logged, crashes=(8,))


UTILITIES = {
    "spectral norm": parametrizations.spectral_norm,
    "weight norm": parametrizations.weight_norm,
    "orthogonal": parametrizations.orthogonal,
    "spectral norm by a hook": nn.utils.spectral_norm,
    "pruning": lambda layer: prune.l1_unstructured(layer, "weight", 0.3),
    "cumulative batch norm": lambda layer: nn.Sequential(layer, nn.BatchNorm1d(8, momentum=None)),
    "lazy": lambda layer: nn.LazyLinear(8),
}


@pytest.mark.parametrize("utility", UTILITIES)
def test_the_utilities_of_torch(warnings_logged, utility):
    def build(folder):
        return trainer_of(folder, Net(UTILITIES[utility](nn.Linear(8, 8))))

    assert_resumes_exactly(build, warnings_logged)


def test_a_mask_that_a_callback_tightens(warnings_logged):
    def tighten(state, control, model, **_):
        if state.global_step % 4 == 0:
            prune.l1_unstructured(model.first, "weight", 0.1)

    def build(folder):
        model = Net()
        prune.identity(model.first, "weight")
        return trainer_of(folder, model, callbacks=[on("on_step_end", tighten)])

    assert_resumes_exactly(build, warnings_logged)


class Forgetful(TrainerCallback):
    steps = 0

    def on_step_end(self, args, state, control, **_):
        self.steps += 1

    def state_dict(self):
        return {"steps": self.steps}

    def load_state_dict(self, state):
        pass


class LoadsHalf(torch.optim.Adam):
    def load_state_dict(self, state):
        super().load_state_dict(state)
        next(iter(self.state.values()))["exp_avg"].zero_()


def forgetful_callback(folder, **arguments):
    return trainer_of(folder, callbacks=[Forgetful()], arguments=arguments)


def forgetful_optimiser(folder, **arguments):
    model = Net()
    optimizers = LoadsHalf(model.parameters()), None
    return trainer_of(folder, model, optimizers=optimizers, arguments=arguments)


@pytest.mark.parametrize(
    ("build", "named"),
    [(forgetful_callback, "Forgetful['steps']"), (forgetful_optimiser, "[0]['exp_avg']")],
)
def test_a_load_that_loses_something_is_named_before_the_first_step(warnings_logged, build, named):
    attempt(build, crash_at=6)
    with pytest.raises(DivergenceError, match="not what was saved"):
        attempt(lambda folder: build(folder, on_divergence="raise"))

    attempt(build)

    [warning] = warnings_logged()
    assert named in warning
    assert verdicts() == [("diverged", 5, "loaded state")] * 2

"""Two of torch's calls without their Python wrappers, which cost as much as a small model's maths.

Each does exactly what the public call does, and makes that call whenever a wrapper has work to do
or torch is built in another way.
"""

import functools
import sys
from collections.abc import Callable
from types import ModuleType
from typing import Any

import torch
from torch.overrides import has_torch_function_unary


def _unless_patched(function: Any, module: ModuleType) -> Any:
    code = getattr(function, "__code__", None)
    return function if code and code.co_filename == module.__file__ else None


_METHOD = _unless_patched(torch.Tensor.backward, torch._tensor)
_FUNCTION = _unless_patched(torch.autograd.backward, torch.autograd)


def step_function(optimizer: Any) -> Callable[[], object]:
    """Return what does `optimizer.step()`. Its wrapper runs step hooks in a profiler scope."""
    kind, module = type(optimizer), sys.modules[torch.optim.Optimizer.__module__]
    try:
        wrapped = kind.step
        is_wrapper = wrapped.__code__ is torch.optim.Optimizer.profile_hook_step(print).__code__
        bare, is_profiling = wrapped.__wrapped__, torch._C._autograd._profiler_enabled
        hooks = (
            optimizer._optimizer_step_pre_hooks,
            optimizer._optimizer_step_post_hooks,
            module._global_optimizer_pre_hooks,
            module._global_optimizer_post_hooks,
        )
    except AttributeError:
        is_wrapper = False

    def step() -> object:
        # torch's schedulers replace the instance's method.
        is_usual = is_wrapper and kind.step is wrapped and "step" not in optimizer.__dict__
        if is_usual and not (any(hooks) or is_profiling()):
            return bare(optimizer)
        return optimizer.step()

    return step


def backward(loss: Any) -> None:
    """Do `loss.backward()`. Its wrappers check arguments that are not given here."""
    is_usual = torch.Tensor.backward is _METHOD and torch.autograd.backward is _FUNCTION
    if is_usual and type(loss) is torch.Tensor and _is_plain_scalar(loss) and _engine_works():
        _run_engine(loss)
    else:
        loss.backward()


def _is_plain_scalar(loss: torch.Tensor) -> bool:
    is_scalar = loss.requires_grad and not loss.ndim and loss.is_floating_point()
    return is_scalar and not has_torch_function_unary(loss)


def _run_engine(loss: torch.Tensor) -> None:
    torch.autograd.graph._engine_run_backward(
        (loss,),
        (torch.ones_like(loss),),
        False,
        False,
        (),
        allow_unreachable=True,
        accumulate_grad=True,
    )


@functools.cache
def _engine_works() -> bool:
    try:
        with torch.inference_mode(False), torch.enable_grad():  # type: ignore[no-untyped-call, unused-ignore]
            probe = torch.ones((), device="cpu", requires_grad=True)
            _run_engine(probe + probe)
        return probe.grad is not None and bool(probe.grad == 2)
    except (AttributeError, TypeError, RuntimeError):
        return False

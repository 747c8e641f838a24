"""What would make a rank-invariant run depend on its ranks, and shows before any batch runs."""

import inspect
from collections.abc import Iterator
from typing import Any

import torch

from orchestra.codec import is_sharded
from orchestra.core import TrainingArguments
from orchestra.distributed import ProcessGroup
from orchestra.errors import RankError
from orchestra.rng import global_rng

_TRIAL_SHAPE, _TRIAL_STEPS = (77, 67), 4


def refusal(cause: str) -> ValueError:
    return ValueError(f"rank_invariant cannot hold: {cause}")


def check_model(model: torch.nn.Module, args: TrainingArguments) -> None:
    if cause := next(_faults_of(model, args), None):
        raise refusal(cause)


def _faults_of(model: torch.nn.Module, args: TrainingArguments) -> Iterator[str]:
    for path, module in model.named_modules(prefix="model"):
        name = f"{path} ({type(module).__name__})"
        is_compiled = hasattr(module, "_orig_mod") or getattr(module, "_compiled_call_impl", None)
        if args.torch_compile or is_compiled:
            yield (
                "torch.compile chooses kernels by the first batch that a rank sees, and by how "
                f"the model is split. Leave {name} uncompiled."
            )
        if isinstance(module, torch.nn.SyncBatchNorm):
            yield f"{name} mixes the rows of however many ranks there are. Use plain BatchNorm."
        if getattr(module, "sparse", False) is True:
            yield f"{name} has sparse gradients. Use sparse=False."
    if args.device.type == "cuda" and torch.backends.cudnn.benchmark:
        yield "torch.backends.cudnn.benchmark lets each process choose its kernels. Turn it off."


def check_is_whole(model: torch.nn.Module) -> None:
    if any(map(is_sharded, model.parameters())):
        raise refusal(
            "the model is sharded already, in a way that one process could not repeat. Give the "
            "Trainer the plain model, and set fsdp=True."
        )


def check_ranks_are_alike(process_group: ProcessGroup, device: torch.device) -> None:
    def described() -> str:
        is_gpu = device.type == "cuda"
        kind = (
            torch.cuda.get_device_name(device)
            if is_gpu
            else torch.backends.cpu.get_cpu_capability()
        )
        return f"torch {torch.__version__} on {kind}"

    first, *others = process_group.from_each(described)
    for rank, other in enumerate(others, 1):
        if other != first:
            raise RankError(
                f"rank_invariant cannot hold: rank 0 has {first}, and rank {rank} has {other}, "
                "which rounds otherwise. Give all ranks the same."
            )


def check_is_elementwise(optimizer: Any) -> None:
    """Try a new one of its kind on a matrix, and another on that matrix's rows, cut unevenly."""
    name, remedy = type(optimizer).__name__, "Use an optimiser such as AdamW, or leave fsdp off."
    groups = [each for each in optimizer.param_groups if each["params"]]
    with global_rng.separate_stream(0):
        for group in groups:
            try:
                whole, cut = (_trial(optimizer, group, cuts) for cuts in ([], [1, 4, 17, 40]))
            except Exception as error:
                raise refusal(f"{name} could not be tried on shards ({error}). {remedy}") from error
            if not torch.equal(whole, cut):
                fused = " Turning its option fused off may do." * bool(group.get("fused"))
                raise refusal(
                    f"{name} updates a shard otherwise than a whole tensor. {remedy}{fused}"
                )


def _trial(optimizer: Any, group: dict[str, Any], cuts: list[int]) -> torch.Tensor:
    like, generator = group["params"][0], torch.Generator().manual_seed(0)

    def drawn() -> list[torch.Tensor]:
        values = torch.randn(_TRIAL_SHAPE, generator=generator).to(like.device, like.dtype)
        return [each.clone() for each in values.tensor_split(cuts)]

    parameters = [torch.nn.Parameter(each) for each in drawn()]
    taken = inspect.signature(type(optimizer)).parameters
    settings = {name: value for name, value in optimizer.defaults.items() if name in taken}
    own = {name: value for name, value in group.items() if name != "param_names"}
    trial = type(optimizer)([{**own, "params": parameters, "lr": 0.3}], **settings)
    getattr(trial, "train", lambda: None)()
    for _ in range(_TRIAL_STEPS):
        for parameter, gradient in zip(parameters, drawn(), strict=True):
            parameter.grad = gradient
        trial.step()
    return torch.cat([each.detach() for each in parameters])

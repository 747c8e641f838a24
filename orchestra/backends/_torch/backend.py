"""`TorchBackend`."""

from collections import OrderedDict
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch

from orchestra.backends._idle import Idle
from orchestra.backends._protocol import Backend, BatchResult, Customization, uncompiled_name
from orchestra.backends._torch import device, optimizers, pretrained
from orchestra.backends._torch.closures import LazyClosure, takes_closure_first, use_of_closure
from orchestra.backends._torch.inputs import Columns, Prepared, Signature, not_a_dict
from orchestra.backends._torch.outputs import holds_data, map_tensors, split, to_numpy
from orchestra.backends._torch.stepping import Stepper
from orchestra.codec import Number, weighted_sum
from orchestra.core import TrainingArguments
from orchestra.state import refill_composite_weights
from orchestra.state.torch_modules import hold_buffers, restore_settings
from orchestra.support import logger

_LEAVE_GRADIENTS_ALONE = (torch.optim.SGD, torch.optim.Adam, torch.optim.AdamW)


class TorchBackend(Backend):
    is_invariant = False
    _optimizer: torch.optim.Optimizer

    def __init__(self, model: torch.nn.Module) -> None:
        self._given = self._runner = model
        self._model: torch.nn.Module = getattr(model, "_orig_mod", model)  # under torch.compile
        self._signature = Signature(self._model)
        self._saved = pretrained.SavedWeights(self._model)
        self._kept: list[torch.Tensor | None] = []
        self._closure_use: str | None = None
        self._step_batches: list[tuple[Any, float, Number]] = []
        """For a closure: each batch of the step, with its share and its loss."""
        self._share, self._max_norm = 1.0, 0.0
        self._left_out: set[Any] = set()
        self._is_scaled = self._pins = self._is_dynamic = False
        self._compiler: Any = None
        self._configured_as: object = None
        self._custom = Customization()
        self._survey_model()
        self.stepper = Stepper(self._signature, self._custom, self._mover.device.type)
        self._columns = Columns(self._signature, None, has_own_step=False)

    def configure(self, args: TrainingArguments, custom: Customization) -> None:
        if args.rank_invariant != self.is_invariant:
            raise ValueError(
                "rank_invariant has changed since the Trainer was made. Set it beforehand, and "
                "give a fork the setting of its parent."
            )
        wanted = _configuration(args), custom
        if wanted == self._configured_as:
            return
        model, signature = self._model, self._signature
        device.place(model, args)
        self._pins, self._custom = args.dataloader_pin_memory, custom
        self._survey_model()
        if args.gradient_checkpointing:
            pretrained.enable_gradient_checkpointing(model, args.gradient_checkpointing_kwargs)
        self._compiler = (
            args.torch_compile
            and self._given is model
            and (args.torch_compile_backend or "inductor")
        )
        self._compile(is_dynamic=True)
        dtype = torch.bfloat16 if args.bf16 else torch.float16 if args.fp16 else None
        self.label_names = signature.label_names if args.label_names is None else args.label_names
        self.stepper = Stepper(signature, custom, self._mover.device.type, dtype, self.label_names)
        has_own_step = self._takes_any_batch = bool(custom.compute_loss or custom.training_step)
        kept = {*self.label_names, "shift_labels"} if args.remove_unused_columns else None
        self._columns = Columns(signature, kept, has_own_step=has_own_step)
        self._configured_as = wanted

    def default_optimizer(self, args: TrainingArguments) -> Any:
        return optimizers.default_optimizer(self._model, args)

    def begin_training(self, optimizer: Any, seed: int, *, resuming: bool) -> None:
        if not hasattr(optimizer, "zero_grad"):
            raise TypeError(
                f"A torch model needs a torch optimiser, but got a {type(optimizer).__name__}."
            )
        self._optimizer = optimizer
        self._closure_use, self._max_norm = use_of_closure(optimizer), 0.0
        self._closure_is_first = takes_closure_first(optimizer)
        if self._closure_use == "required":
            self._check_can_recompute()
        self._survey_model()
        own = set(map(id, self._parameters))
        optimized = [each for group in optimizer.param_groups for each in group["params"]]
        self._foreign_parameters = [each for each in optimized if id(each) not in own]
        if own and own.isdisjoint(map(id, optimized)) and not isinstance(optimizer, Idle):
            raise ValueError(
                "The optimiser has none of the model's parameters, so nothing would be trained. "
                "Build it from model.parameters(), after the model is on its device."
            )
        self._model.train()
        self._saved.base_checksum()
        self.stepper.reset_scaler()
        self.clear_gradients()

    def row_cleaner(self, dataset: Any, collator: Any) -> Callable[[Any], Any] | None:
        return self._columns.row_cleaner(dataset, collator)

    def prepare(self, batch: Any) -> Any:
        if type(batch) is not dict and not isinstance(batch, Mapping):
            if not self._takes_any_batch:
                raise not_a_dict(batch)
            return self._mover.move(batch)
        prepared = self._columns.for_model(batch)
        if self.stepper.counts_labels:
            prepared = Prepared({name: device.as_tensor(v) for name, v in prepared.items()})
            prepared.label_count = self._signature.label_count(prepared)
        for name, value in prepared.items():
            prepared[name] = self._mover.move(value)
        return prepared

    def label_count(self, batch: Any) -> int | None:
        return batch.label_count if type(batch) is Prepared else None

    def labels_of(self, batch: Any) -> Any:
        if not isinstance(batch, tuple | list):
            return super().labels_of(batch)
        return batch[1] if len(batch) == 2 else tuple(batch[1:]) or None

    def begin_step(self, step: int) -> None:
        self._kept, self.outputs = [], None

    def accumulate(self, batch: Any, share: float) -> Number:
        if not self._model.training:
            self._model.train()
        self._is_scaled = self.stepper.scaler is not None
        loss = self._backward(batch, share)
        if self._closure_use:
            self._step_batches.append((batch, share, loss))
        return loss

    def usual_step(self, model: Any, batch: Any) -> Any:
        """What an override of `training_step` calls. It returns its share of the step's loss."""
        loss, outputs = self.stepper.train(model, batch, self._share, outputs=self.keeps_outputs)
        self.outputs = outputs if self.keeps_outputs else None
        return loss.detach() * self._share

    def clip(self, max_norm: float) -> Number:
        self._unscale()
        self._max_norm = max_norm
        if self._has_sparse_gradients:
            norm = float(self.gradient_norm())
            for gradient in self._gradients():
                gradient.mul_(min(1.0, max_norm / (norm + 1e-6)))
            return norm
        return device.read(torch.nn.utils.clip_grad_norm_(self._parameters, max_norm))

    def gradient_norm(self) -> Number:
        self._unscale()
        gradients = self._gradients() or [each for each in self._kept if each is not None]
        dense = [each.coalesce().values() if each.is_sparse else each for each in gradients]
        return device.read(torch.nn.utils.get_total_norm(dense))

    def apply(self) -> bool:
        named = {"closure": self._closure()} if self._closure_use else {}
        first = [named.pop("closure")] if named and self._closure_is_first else []
        if (scaler := self.stepper.scaler) and self._gradients():
            self._is_scaled, scale = False, scaler.get_scale()
            scaler.step(self._optimizer, *first)  # it refuses a closure by name
            scaler.update()
            return scaler.get_scale() < scale
        self._optimizer.step(*first, **named)
        return False

    def hold_buffers(self) -> Callable[[], None]:
        return hold_buffers(self._model)

    def drop_update(self) -> None:
        if (scaler := self.stepper.scaler) and self._gradients():
            self._unscale()
            scaler.update()

    def apply_keeps_gradients(self) -> bool:
        optimizer = self._optimizer
        is_simple = type(optimizer) in _LEAVE_GRADIENTS_ALONE and not self.stepper.scaler
        return is_simple and not optimizer.defaults.get("nesterov")

    def clear_gradients(self, *, keep: bool = False) -> None:
        self._kept = [parameter.grad for parameter in self._parameters] if keep else []
        # The optimiser's zero_grad() would miss those of the model that it does not train.
        for parameter in (*self._parameters, *self._foreign_parameters):
            parameter.grad = None
        self._is_scaled = False
        self._step_batches.clear()

    @contextmanager
    def evaluating(self, seed: int) -> Iterator[None]:
        modes = [(module, module.training) for module in self._model.modules()]
        self._survey_model()
        self._model.eval()
        try:
            yield
        finally:
            # A module's own train() may do more than set the flag, so it is called first.
            self._model.train(modes[0][1])
            for module, training in modes:
                module.training = training

    def evaluate(self, batch: Any, *, loss: bool, outputs: bool) -> BatchResult:
        return self.evaluate_later(batch, loss=loss, outputs=outputs)()

    def evaluate_later(self, batch: Any, *, loss: bool, outputs: bool) -> Callable[[], BatchResult]:
        with torch.no_grad():
            value, others = self._infer(batch, loss=loss, outputs=outputs)
            labels = self.labels_of(batch) if outputs else None
            if outputs and (preprocess := self._custom.preprocess_logits_for_metrics):
                reduced = preprocess(others[0] if len(others) == 1 else tuple(others), labels)
                others = list(reduced) if isinstance(reduced, tuple) else [reduced]
        mean = None if value is None else device.read(value.mean())
        # Copies either way, since the model may return a buffer that it reuses.
        is_cpu, both = self._mover.is_cpu, (tuple(others), labels)
        held = to_numpy(both) if is_cpu else map_tensors(torch.clone, both)
        return lambda: BatchResult(
            None if mean is None else float(mean), *(held if is_cpu else to_numpy(held))
        )

    def weights(self) -> dict[str, Any]:
        return self._saved.chosen()

    def weights_like(self, names: Collection[str]) -> dict[str, Any]:
        return self._saved.chosen(names)

    def load_weights(self, weights: dict[str, Any]) -> None:
        own: Any = self._model.state_dict()
        names = {uncompiled_name(name): name for name in own}
        state: Any = OrderedDict((names.get(uncompiled_name(n), n), v) for n, v in weights.items())
        # Without the modules' versions, they would take the weights for an old format.
        state._metadata = getattr(own, "_metadata", None)
        refill_composite_weights(self._model, state)
        self._model.load_state_dict(state, strict=own.keys() <= state.keys())

    def write_extras(self, folder: Path) -> None:
        pretrained.write_extras(self._model, folder)

    def save_natively(self, folder: Path) -> bool:
        if self._signature.is_pretrained:
            pretrained.save(self._model, folder)
        return self._signature.is_pretrained

    def snapshot(self) -> dict[str, Any]:
        names = {id(parameter): name for name, parameter in self._model.named_parameters()}
        groups = [[names.get(id(p)) for p in g["params"]] for g in self._optimizer.param_groups]
        scaler = self.stepper.scaler and self.stepper.scaler.state_dict()
        base = self._saved.base_checksum()
        own = {"groups": groups, "scaler": scaler, "base": base, "dynamic": self._is_dynamic}
        own |= {"closure": True} if self._closure_use == "optional" else {}
        return {"attributes": {}, "buffers": {}, **own}  # format 1 has those two

    def restore(self, snapshot: dict[str, Any]) -> None:
        restore_settings(self._model, snapshot)
        if self._is_dynamic and not snapshot.get("dynamic"):  # the run began with torch's default
            self._compile(is_dynamic=None)
        if self._closure_use == "optional" and not snapshot.get("closure"):  # it began without one
            self._closure_use = None
        self._saved.check_base(snapshot.get("base"))
        if self.stepper.scaler and snapshot.get("scaler"):
            self.stepper.scaler.load_state_dict(snapshot["scaler"])

    def add_missing_groups(self, snapshot: dict[str, Any]) -> None:
        parameters = dict(self._model.named_parameters())
        for names in snapshot["groups"][len(self._optimizer.param_groups) :]:
            self._optimizer.add_param_group({"params": [parameters[n] for n in names if n]})

    def _gradients_by_name(self) -> dict[str, Any]:
        scale = self.stepper.scaler.get_scale() if self.stepper.scaler else 1.0
        named = self._model.named_parameters()
        return {uncompiled_name(n): p.grad.detach() / scale for n, p in named if p.grad is not None}

    def _find_changed_weights(self) -> None:
        self._saved.find_changes()

    def _trained_weights(self) -> dict[str, Any]:
        return self._saved.trained()

    def _regroup(self, snapshot: dict[str, Any], *, may_shorten: bool) -> None:
        """Give each group the parameters that callbacks had added to it by the snapshot."""
        parameters = dict(self._model.named_parameters())
        names = {id(parameter): name for name, parameter in parameters.items()}
        for group, saved in zip(self._optimizer.param_groups, snapshot["groups"], strict=False):
            own = [names.get(id(each)) for each in group["params"]]
            if own == saved[: len(own)] and all(name in parameters for name in saved[len(own) :]):
                group["params"] += [parameters[name] for name in saved[len(own) :]]
            elif may_shorten and own[: len(saved)] == saved:
                del group["params"][len(saved) :]

    def _compile(self, *, is_dynamic: bool | None) -> None:
        """By default kernels change once a second shape is seen, which a resume forgets."""
        self._is_dynamic, self._runner = bool(self._compiler and is_dynamic), self._given
        if self._compiler:
            self._runner = torch.compile(self._model, backend=self._compiler, dynamic=is_dynamic)  # type: ignore[assignment]
        if self._is_dynamic and self._signature.is_pretrained:
            # torch fails on a float that it has made dynamic, inside a checkpointed block.
            constant_floats: Any = torch._dynamo.config.patch(specialize_float=True)
            vars(self._runner)["forward"] = constant_floats(self._runner.forward)

    def _survey_model(self) -> None:
        self._parameters = list(self._model.parameters())
        tensors = [*self._parameters[:1], *self._model.buffers()]
        self._mover = device.Mover(
            tensors[0].device if tensors else torch.device("cpu"), pins=self._pins
        )
        self._has_sparse_gradients = any(
            getattr(module, "sparse", False) is True for module in self._model.modules()
        )

    def _gradients(self) -> list[torch.Tensor]:
        return [each.grad for each in self._parameters if each.grad is not None]

    def _unscale(self) -> None:
        if self._is_scaled and self.stepper.scaler and self._gradients():
            self._is_scaled = False
            self.stepper.scaler.unscale_(self._optimizer)

    def _infer(self, batch: Any, *, loss: bool, outputs: bool) -> tuple[Any, list[Any]]:
        custom, ignored = self._custom, pretrained.ignored_outputs(self._model)
        is_custom = custom.compute_loss or custom.compute_loss_func
        if is_custom and not loss and isinstance(batch, Mapping):
            return None, self._data_in(split(self.stepper.forward(self._runner, batch), ignored)[1])
        value, returned = self.stepper.loss(self._runner, batch, outputs=outputs)
        if outputs and returned is None:
            raise TypeError(
                "compute_metrics and predict() need the model's outputs. Make compute_loss return "
                "(loss, outputs) when return_outputs is True."
            )
        own_loss, others = split(returned, ignored)
        return value if is_custom else own_loss, self._data_in(others) if outputs else []

    def _data_in(self, outputs: dict[Any, Any]) -> list[Any]:
        kept = {name: value for name, value in outputs.items() if holds_data(value)}
        for name in outputs.keys() - kept.keys() - self._left_out:
            if outputs[name] is not None:
                self._left_out.add(name)
                logger.warning(
                    f"The model's output {name!r} is a {type(outputs[name]).__name__}, which is "
                    "left out of the predictions. To keep it, return a tensor or a list with an "
                    "item for each row."
                )
        return list(kept.values())

    def _backward(self, batch: Any, share: float) -> Number:
        stepper = self.stepper
        if not stepper.own_step:
            loss, outputs = stepper.train(self._runner, batch, share, outputs=self.keeps_outputs)
            if self.keeps_outputs:
                self.outputs = outputs
            return device.read(loss)
        self._share = share
        with stepper.precision(self._runner):
            part = stepper.own_step(self._runner, batch, self.step_label_count)
        if not (isinstance(part, torch.Tensor) and part.numel() == 1):
            raise TypeError(
                f"training_step must return its share of the step's loss, as a tensor, but it "
                f"returned {part!r:.80}."
            )
        # The loop weights each batch's loss itself.
        return weighted_sum([(1 / share if share else 0.0, device.read(part))])

    def _closure(self) -> Callable[[], Any]:
        if self._closure_use == "required":
            return self._recompute
        self._unscale()
        return LazyClosure(
            [each for group in self._optimizer.param_groups for each in group["params"]],
            lambda: sum(share * float(loss) for _, share, loss in self._step_batches),
            self._recompute,
        )

    def _recompute(self) -> float:
        """Evaluate the step again, at the weights that the optimiser has moved to."""
        self._check_can_recompute()
        for parameter in (*self._parameters, *self._foreign_parameters):
            parameter.grad = None
        with torch.enable_grad():
            loss = sum(
                share * float(self._backward(b, share)) for b, share, _ in self._step_batches
            )
        if self._max_norm and self._closure_use == "optional":  # a line search needs them whole
            self.clip(self._max_norm)
        return loss

    def _check_can_recompute(self) -> None:
        name = type(self._optimizer).__name__
        if self._ranks:
            raise ValueError(
                f"{name} evaluates a step several times, which several ranks cannot do in step. "
                "Use another optimiser, or one process without rank_invariant."
            )
        if self.stepper.scaler:
            raise ValueError(
                f"{name} evaluates a step several times, which fp16's scaler cannot. Use bf16."
            )


def _configuration(args: TrainingArguments) -> list[Any]:
    names = (
        *("use_cpu", "bf16", "fp16", "torch_compile", "torch_compile_backend"),
        *("gradient_checkpointing", "dataloader_pin_memory", "remove_unused_columns"),
    )
    return [*(getattr(args, name) for name in names), repr(args.label_names)]

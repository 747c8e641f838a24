"""The methods of a step that a subclass of `Trainer` may override or call, as in Transformers."""

from contextlib import AbstractContextManager, nullcontext
from types import SimpleNamespace
from typing import TYPE_CHECKING, Any

from orchestra.backends import Backend
from orchestra.core import unsupported


class StepMethods:
    _model_backend: Backend

    def compute_loss(
        self,
        model: Any,
        inputs: Any,
        return_outputs: bool = False,
        num_items_in_batch: int | None = None,
    ) -> Any:
        """Override this to give a torch model a loss of your own.

        Args:
            model: The model to call.
            inputs: One batch, already on the device.
            return_outputs: Whether the model's outputs are wanted too.
            num_items_in_batch: The number of this batch's labels, or None if they are not counted.

        Returns:
            The batch's mean loss, or `(loss, outputs)`. Do not scale it for gradient accumulation,
            which the Trainer does.
        """
        loss, outputs = self._torch_backend().stepper.usual_loss(model, inputs, num_items_in_batch)
        if loss is None and model.training:
            from orchestra.backends.pytorch import no_loss

            raise no_loss(outputs, loss, inputs)
        return (loss, outputs) if return_outputs else loss

    def training_step(self, model: Any, inputs: Any, num_items_in_batch: int | None = None) -> Any:
        """Run one batch forward and backward. An override usually calls this through `super()`.

        Args:
            model: The model to call.
            inputs: One batch, already on the device.
            num_items_in_batch: The number of the whole step's labels, or None if they are not
                counted.

        Returns:
            The batch's mean loss, times the fraction of the step's rows or labels that it has.
        """
        # Without the count that the loop took, the labels are counted as they are now.
        batch = dict(inputs) if num_items_in_batch is None and isinstance(inputs, dict) else inputs
        return self._torch_backend().usual_step(model, batch)

    def compute_loss_context_manager(self) -> AbstractContextManager[Any]:
        """There is nothing to enter: under `bf16` or `fp16`, the model's calls autocast anyway."""
        return nullcontext()

    @property
    def accelerator(self) -> Any:
        """Has `backward(loss)`, which scales under `fp16`; `device`; and `unwrap_model(model)`."""
        backend = self._torch_backend()
        return SimpleNamespace(
            backward=backend.stepper.backward,
            device=backend._mover.device,
            unwrap_model=lambda model: getattr(model, "_orig_mod", model),
        )

    def _prepare_inputs(self, inputs: Any) -> Any:
        """Transformers' name for moving a batch to the device. A step's batch is there already."""
        return self._torch_backend()._mover.move(inputs)

    if not TYPE_CHECKING:  # or type checkers would accept any name

        def __getattr__(self, name: str) -> Any:
            if name in unsupported.TRAINER_ATTRIBUTES:
                raise AttributeError(f"Trainer has no {name}. Do without it. {unsupported.ADOPT}")
            return object.__getattribute__(self, name)  # for the usual error

    def _torch_backend(self) -> Any:
        if not hasattr(self._model_backend, "stepper"):
            raise AttributeError("This is for a torch model. Use the model's own loss function.")
        return self._model_backend


def overridden(trainer: object, name: str, base: type) -> Any:
    """Return the trainer's method if a subclass or an assignment has replaced it."""
    method = getattr(trainer, name)
    return None if getattr(method, "__func__", None) is getattr(base, name) else method


def refuse_unused_overrides(trainer: object) -> None:
    for name, instead in unsupported.TRAINER_METHODS.items():
        if getattr(type(trainer), name, None) is not getattr(StepMethods, name, None):
            raise TypeError(
                f"{type(trainer).__name__} overrides {name}, which Orchestra never calls. "
                f"{instead} {unsupported.ADOPT}"
            )

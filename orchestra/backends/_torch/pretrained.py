"""What Transformers' and PEFT's models need, found by their attributes: neither is imported."""

import copy
import sys
from collections.abc import Collection
from pathlib import Path
from typing import Any

from orchestra.backends._protocol import uncompiled_name
from orchestra.codec import is_sharded
from orchestra.codec.arrays import as_whole, fingerprint
from orchestra.support import logger


def is_pretrained(model: Any) -> bool:
    has_config = hasattr(getattr(model, "config", None), "save_pretrained")
    return hasattr(model, "save_pretrained") and (has_config or has_adapters(model))


def has_adapters(model: Any) -> bool:
    return hasattr(model, "save_pretrained") and bool(getattr(model, "peft_config", None))


def unwrapped(model: Any) -> Any:
    """Return the model whose `forward` a PEFT wrapper passes its arguments on to."""
    return model.get_base_model() if hasattr(type(model), "get_base_model") else model


def shifts_labels(model: Any) -> bool:
    """Tell whether its loss leaves out each row's first label, by Transformers' own table."""
    losses = getattr(sys.modules.get("transformers.loss.loss_utils"), "LOSS_MAPPING", {})
    loss = losses.get(getattr(model, "loss_type", None))
    is_causal = getattr(loss, "__name__", None) == "ForCausalLMLoss"
    return is_causal and not getattr(model.config, "is_encoder_decoder", False)


def ignored_outputs(model: Any) -> Collection[str]:
    names: Collection[str] = getattr(
        getattr(model, "config", None), "keys_to_ignore_at_inference", ()
    )
    return {*names, "past_key_values"} if is_pretrained(model) else ()


def enable_gradient_checkpointing(model: Any, settings: dict[str, Any] | None) -> None:
    # Transformers has renamed the method. The reentrant kind loses the gradients of adapters.
    for name in ("activation_checkpointing_enable", "gradient_checkpointing_enable"):
        if enable := getattr(model, name, None):
            given = {"use_reentrant": False, **(settings or {})}
            own = {key: given.pop(key) for key in ("every_n_layers", "offload") if key in given}
            enable(given, **own)
            return
    raise ValueError(
        f"gradient_checkpointing needs a model with gradient_checkpointing_enable(), which "
        f"{type(model).__name__} lacks. Use torch.utils.checkpoint in its forward instead."
    )


def save(model: Any, folder: Path, **settings: Any) -> None:
    """Call `save_pretrained` with the compiled layers unwrapped, whose weights it would misname."""
    compiled = [
        (parent._modules, name, child)
        for parent in model.modules()
        for name, child in parent._modules.items()
        if "_orig_mod" in getattr(child, "_modules", ())
    ]
    try:
        for children, name, child in compiled:
            children[name] = child._orig_mod
        model.save_pretrained(str(folder), **settings)
    finally:
        for children, name, child in compiled:
            children[name] = child


def write_extras(model: Any, folder: Path) -> None:
    """Add what `from_pretrained` needs beside `model.safetensors`."""
    if has_adapters(model):
        save(model, folder)
    # A wrapper, such as a SentenceTransformer, has the config of a model with other weights' names.
    elif is_pretrained(model) and hasattr(type(model), "can_generate"):
        config = copy.deepcopy(model.config)
        config.architectures, config.dtype = [type(model).__name__], model.dtype
        config.save_pretrained(folder)
        if model.can_generate():
            model.generation_config.save_pretrained(folder)


class SavedWeights:
    """Chooses what of a `state_dict` goes into a checkpoint.

    Transformers wants a tied weight under one name alone. A model with adapters leaves out the
    parameters that have been frozen and untouched ever since it came here.
    """

    def __init__(self, model: Any) -> None:
        self._model = model
        parameters = model.named_parameters(remove_duplicate=False) if has_adapters(model) else ()
        self._frozen = {name: p for name, p in parameters if not p.requires_grad}
        self._digests: dict[str, str] = {}
        self._always_saved = (
            None if not self._frozen else set(model.state_dict()) - set(self._frozen)
        )
        self._base_checksum: str | None = None
        self._in_format_1: str | None = None

    def chosen(self, also: Collection[str] | None = None) -> dict[str, Any]:
        """With *also*, return those that any checkpoint has, and these names."""
        state = dict(self._model.state_dict())
        asked = {uncompiled_name(name): name for name in also or ()}
        if self._always_saved is not None:
            self._frozen = {name: p for name, p in self._frozen.items() if not p.requires_grad}
            state = {
                name: value
                for name, value in state.items()
                if (name not in self._frozen if also is None else name in self._always_saved)
                or uncompiled_name(name) in asked
            }
        state = {uncompiled_name(name): value for name, value in state.items()}
        if self._always_saved is None:
            self._untie(state)
        # An earlier release's checkpoint has the names of compiled layers as torch gives them.
        return {asked.get(name, name): value for name, value in state.items()}

    def _untie(self, state: dict[str, Any]) -> None:
        tied = getattr(self._model, "all_tied_weights_keys", None) or {}
        named = self._model.named_parameters(remove_duplicate=False) if tied else ()
        parameters = {uncompiled_name(name): parameter for name, parameter in named}
        for name, source in tied.items():
            if name in parameters and parameters[name] is parameters.get(source):
                del state[name]

    def trained(self) -> dict[str, Any]:
        if self._always_saved is None:
            return self.chosen()
        named = self._model.named_parameters()
        return self.chosen({uncompiled_name(name) for name, p in named if p.requires_grad})

    def find_changes(self) -> None:
        """By content, since merging an adapter writes to `.data`, which leaves no other trace."""
        now = dict(self._model.named_parameters(remove_duplicate=False)) if self._frozen else {}
        self._frozen = {
            name: now[name]
            for name in self._frozen.keys() & now.keys()
            if name not in self._digests or fingerprint(now[name]) == self._digests[name]
        }

    def base_checksum(self) -> str | None:
        """Return that of the frozen weights, as of the first call."""
        if self._base_checksum is None and self._always_saved is not None:
            frozen = {name: p for name, p in self._frozen.items() if not p.is_meta}
            self._digests = {name: fingerprint(parameter) for name, parameter in frozen.items()}
            # PEFT keeps an unused copy of each module that it trains whole, such as a new head.
            used = {name: p for name, p in frozen.items() if ".original_module." not in name}
            self._base_checksum = fingerprint(as_whole(used))
            is_other = len(used) < len(frozen) or any(map(is_sharded, frozen.values()))
            self._in_format_1 = fingerprint(frozen) if is_other else None
        return self._base_checksum

    def check_base(self, saved: str | None) -> None:
        if saved not in (None, self.base_checksum(), self._in_format_1):
            self._base_checksum = saved
            logger.warning(
                "The frozen weights differ from those that this checkpoint was trained on, and it "
                "does not hold them. Load the same base model, in the same dtype."
            )

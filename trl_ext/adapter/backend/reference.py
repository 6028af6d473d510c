"""Makes the reference model the starting policy when an adapter's initialisation changes the base weights."""

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from copy import copy
from typing import Any

from trl_ext.patching import patched

_KEEP_BASE_WEIGHTS = (True, False, "gaussian", "eva", "orthogonal")
"""The values of LoRA's `init_lora_weights` that do. PiSSA, OLoRA, CorDA and LoftQ move a part into the adapter."""


@contextmanager
def as_starting_policy(trainer: Any, given_model: Any) -> Iterator[None]:
    """Wraps TRL's constructor, which would take the policy without its adapter as the reference model.

    If the given model has an adapter already, TRL adds a frozen copy of it. That copy must not be initialised in the
    same way, which would change the base weights a second time.
    """
    config = _adapter_that_changes_base(given_model)
    with patched(config, init_lora_weights=True) if config else nullcontext():
        yield
    model = trainer.model
    config = _adapter_that_changes_base(model)
    if config is None or not trainer.args.beta:
        return
    frozen = copy(config)
    frozen.init_lora_weights = True
    if "ref" in model.peft_config:
        model.peft_config["ref"] = frozen
        return
    model.add_adapter("ref", frozen)
    for name, weight in model.named_parameters():
        if ".default." in name:
            model.get_parameter(name.replace(".default.", ".ref.")).data = weight.data.clone()


def _adapter_that_changes_base(model: Any) -> Any:
    """The configuration of the model's adapter, if it has one of that kind."""
    config = getattr(model, "peft_config", {}).get("default")
    return None if getattr(config, "init_lora_weights", True) in _KEEP_BASE_WEIGHTS else config

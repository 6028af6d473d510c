"""Makes the reference model the starting policy, where an adapter keeps TRL's from being that."""

import copy
import logging
import re
from collections.abc import Iterator, MutableMapping
from contextlib import contextmanager, nullcontext
from typing import Any

from trl_ext.utils.patching import patch_attributes

logger = logging.getLogger("trl_ext")
_KEEP_BASE_WEIGHTS = (True, False, "gaussian", "eva", "orthogonal")
"""The values of LoRA's `init_lora_weights` that do. PiSSA, OLoRA, CorDA and LoftQ move a part into the adapter."""
_OF_THE_ADAPTER = re.compile(r"\.default(?=\.|$)")


@contextmanager
def use_starting_policy_as_reference(trainer: Any, given: MutableMapping[str, Any]) -> Iterator[None]:
    """Wraps TRL's constructor, whose arguments are `given`. It takes the policy without its adapter as the reference.

    If the given model has an adapter already, TRL adds a frozen copy of it. That copy must not be initialised in the
    same way, which would change the base weights a second time.
    """
    if str(getattr(given.get("peft_config"), "init_lora_weights", "")).startswith("pissa_niter"):
        logger.warning("PiSSA uses the exact SVD. Loading the adapter would redo a random one, and give another model.")
        given["peft_config"] = _initialised_by(given["peft_config"], "pissa")
    config = _adapter_that_changes_base(given["model"])
    with patch_attributes(config, init_lora_weights=True) if config else nullcontext():
        yield
    model = trainer.model
    if (config := _adapter_that_changes_base(model)) and trainer.args.beta:
        if "ref" not in model.peft_config:
            model.add_adapter("ref", _initialised_by(config, True))
        model.peft_config["ref"] = _initialised_by(config, True)
    if trainer.args.beta and "ref" in getattr(model, "peft_config", ()):
        for name, weight in model.named_parameters():  # TRL's own copy leaves out the adapters of embeddings
            if _OF_THE_ADAPTER.search(name):
                model.get_parameter(_OF_THE_ADAPTER.sub(".ref", name)).data = weight.data.clone()


def _adapter_that_changes_base(model: Any) -> Any:
    """The configuration of the model's adapter, if it has one of that kind."""
    config = getattr(model, "peft_config", {}).get("default")
    return None if getattr(config, "init_lora_weights", True) in _KEEP_BASE_WEIGHTS else config


def _initialised_by(config: Any, method: str | bool) -> Any:
    config = copy.copy(config)
    config.init_lora_weights = method
    return config

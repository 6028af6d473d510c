"""Loads the weights of a checkpoint that transformers has saved under other names than the model's own.

It saves many vision-language models and mixtures of experts in the layout in which they were published. Its trainer
then finds no such weights in the model, warns, and goes on from those that the run began with.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch

from trl_ext.utils.patching import patch_attributes


@contextmanager
def load_renamed_weights(trainer: Any, checkpoint: str) -> Iterator[None]:
    """Wraps the trainer's own loading. If that leaves weights over, `from_pretrained` reads them, and renames them."""
    warn = trainer._issue_warnings_after_load

    def load_again_or_warn(result: Any) -> None:
        model = trainer.accelerator.unwrap_model(trainer.model, keep_torch_compile=False)
        if result.unexpected_keys and result.missing_keys and not hasattr(model, "peft_config"):
            widest = max((weight.dtype for weight in model.parameters()), key=lambda dtype: dtype.itemsize)
            with torch.random.fork_rng(devices=[]):
                saved, report = type(model).from_pretrained(checkpoint, dtype=widest, output_loading_info=True)
            if not report["missing_keys"]:  # which would have been given random values
                result = model.load_state_dict(saved.state_dict(), strict=False)
        warn(result)

    with patch_attributes(trainer, _issue_warnings_after_load=load_again_or_warn):
        yield

"""Saved teachers for the policies of the short runs."""

import functools
import tempfile

import torch
from safetensors.torch import save_model

from trl_ext.testing.agents import tiny_processor, tiny_vision_model, tool_calling_model, tool_calling_tokenizer
from trl_ext.testing.models import tiny_model, tiny_tokenizer

_POLICIES = {
    "text": (tiny_model, tiny_tokenizer),
    "episodes": (tool_calling_model, tool_calling_tokenizer),
    "images": (tiny_vision_model, lambda: tiny_processor().tokenizer),
}


def teacher_for(kind):
    """The folder of a model that is the policy of such runs with a sharper head. It lasts as long as the process."""
    return _saved(kind).name


@functools.cache
def _saved(kind):
    model, tokenizer = (build() for build in _POLICIES[kind])
    with torch.no_grad():
        model.lm_head.weight.mul_(1.2)
    folder = tempfile.TemporaryDirectory()
    model.config.architectures = [type(model).__name__]
    model.config.save_pretrained(folder.name)
    tokenizer.save_pretrained(folder.name)
    save_model(model, f"{folder.name}/model.safetensors")
    return folder
